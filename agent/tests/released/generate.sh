#!/bin/bash
# Records the files that a released agent writes. Run as root, with curl, jq and python3:
#   generate.sh RELEASED_BINARY NEW_OUTPUT_DIRECTORY
set -euo pipefail
# The PID namespace ends every agent when the script exits.
[ $$ = 1 ] || exec unshare --net --pid --fork --kill-child bash "$0" "$@"

hearsay=$(realpath "$1")
mkdir "$2"
output_directory=$(realpath "$2")
work_directory=$(mktemp -d)
trap 'rm -rf "$work_directory"' EXIT
cd "$work_directory"
voters=--voters=node-000,node-001,node-002
pids=()

# The addresses of the first three test hosts, so that the saved peers are valid in the tests.
ip link set lo up
for host in 1 2 3; do ip address add "198.18.0.$host/32" dev lo; done

run_cli() { HEARSAY_API="$work_directory/$1.sock" "$hearsay" "${@:2}"; }
post_json() { curl -fsS --unix-socket "$1.sock" -d "$3" "http://hearsay/v1/$2"; }

start_agent() {
    local name=node-00$1
    "$hearsay" agent --name "$name" --bind "198.18.0.$(($1 + 1))" --join 198.18.0.1 \
        --fast-path off --key-file cluster.key --data-dir "$name" --api "$1.sock" \
        --authority authority.toml --identity "$name.identity" "${@:2}" 2>>agents.log &
    pids[$1]=$!
}

"$hearsay" keygen >cluster.key
"$hearsay" ca init
"$hearsay" ca sign node-000 node-001 node-002 node-003 retired
"$hearsay" ca revoke retired --offline
# The hosts' copy lacks the later revocation of node-003, which only state.json has.
cp hearsay-ca/authority.toml .

# node-001 is not a voter yet, so its TCP port is free to record what node-000 sends first.
start_agent 0 "$voters"
start_agent 1
python3 >handshake.txt <<'PYTHON'
import socket
connection, _ = socket.create_server(("198.18.0.2", 7979)).accept()
print("# The first bytes that node-000 sent to the voter node-001, under cluster.key.")
print("initiator", connection.recv(53, socket.MSG_WAITALL).hex())
PYTHON
kill "${pids[@]}"
wait
rm -r node-000 node-001

for index in 0 1 2; do start_agent "$index" "$voters"; done
run_cli 0 wait --members 3
for _ in $(seq 30); do run_cli 0 lease list && break; sleep 1; done
run_cli 0 tags --set role=web --set 'note=a=é b'
run_cli 1 maintenance on --reason 'new disk'
run_cli 0 keys rotate
run_cli 0 ca revoke node-003
run_cli 2 event deploy v42

post_json 0 leases/acquire '{"name": "in-snapshot", "ttl_ms": 3600000}'
# Over 1 MiB of log entries causes a snapshot. The group is empty, so the state stays small.
message=$(printf '%16000s' '' | tr ' ' x)
for _ in $(seq 70); do run_cli 0 group send empty "$message" 2>/dev/null || true; done
post_json 1 leases/acquire '{"name": "after-snapshot", "ttl_ms": 3600000}'

run_cli 0 lease list --json | jq . >leases.json
run_cli 0 info --json | jq .key_ids >key-ids.json
kill -USR2 "${pids[@]}"
wait

gzip -9n node-00?/quorum.redb
cp -r node-00? ./*.identity ./*.json hearsay-ca authority.toml cluster.key handshake.txt "$output_directory"
