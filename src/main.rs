fn main() -> std::process::ExitCode {
    shuntly::main()
}
