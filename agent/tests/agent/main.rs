//! The `hearsay` binary as an operator meets it: real processes, on loopback and on test hosts.

mod address_changes;
mod addresses;
mod certificates;
mod commands;
mod discovery;
mod dns;
mod event_recovery;
mod events;
mod handler_pause;
mod handlers;
mod haproxy;
mod keys;
mod latency;
mod lifecycle;
mod monitoring;
mod package;
mod plan;
mod reachability;
mod readiness;
mod routed;
mod seeds;
mod serf;
mod settings;
mod support;
mod surroundings;
mod top;
