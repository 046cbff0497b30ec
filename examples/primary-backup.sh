#!/bin/sh
# A counter that survives its hosts. Run this once on each of several members, with the member's name.
# The oldest in the group is the primary and counts; the backups follow, ready to go on from there.
me=$1
hearsay group join counter --ttl 2s | while read -r kind view who what; do
    case $kind in
        view) primary=${who%%,*}; [ -z "$count$seen" ] && [ "$who" = "$me" ] && count=0; seen=1 ;;
        message) count=$what; echo "$count from $who" ;;
        out) exit 1 ;;
    esac
    [ "$primary" = "$me" ] || continue
    # A backup that joined too late to learn the count must not start from nothing.
    [ -n "$count" ] || exit 1
    sleep 0.1
    # Refused if the view has changed, and then the new view is the next thing that this loop reads.
    hearsay group send counter --view "$view" $((count + 1)) >/dev/null
done
