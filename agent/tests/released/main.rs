//! The current agent on files and connections of the released version. See `README.md`.

mod authority;
mod data_directory;
mod fixtures;
mod voter_connection;
