//! The `fewstep` command.

fn main() -> std::process::ExitCode {
    fewstep::cli::run()
}
