//! The host's side: boots a guest, and reads the results from its console.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::HEARSAY;
use crate::matrix::{Case, Guest};
use crate::nics::build_qemu_options;

const CACHE_DIRECTORY: &str = env!("CARGO_TARGET_TMPDIR");
const TIMEOUT_SECONDS_PER_CASE: usize = 600;

/// Succeeds if every one of `cases` ran in `guest` and passed. The console is written to a file
/// as it comes, so that a long run can be followed.
pub fn run_guest(guest: Guest, cases: &[Case]) -> Result<()> {
    let file_name = format!("{guest}.log").replace("::", "-");
    let console_path = Path::new(CACHE_DIRECTORY).join(file_name);
    let console_file = File::create(&console_path)?;
    let status = Command::new("sh")
        .arg(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/qemu/boot.sh"))
        .args([guest.kernel.series(), CACHE_DIRECTORY, HEARSAY])
        .arg(std::env::current_exe()?)
        .args(cases.iter().map(Case::to_string))
        .env("GUEST_DEVICES", build_qemu_options(guest.driver))
        .env("GUEST_TIMEOUT_SECONDS", (TIMEOUT_SECONDS_PER_CASE * cases.len()).to_string())
        .stdout(console_file.try_clone()?)
        .stderr(console_file)
        .status()?;
    let console = String::from_utf8_lossy_owned(fs::read(&console_path)?);
    let expected_summary = format!("test result: ok. {} passed;", cases.len());
    ensure!(
        console.contains(&expected_summary),
        "the console of {guest} lacks {expected_summary:?} (boot.sh: {status}):\n{console}"
    );
    Ok(())
}
