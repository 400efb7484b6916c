//! spin checks `fleet.pml`, a model of the fleet's protocol, in every interleaving.

use std::fs;
use std::path::Path;
use std::process::Command;

const MODEL: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/model/fleet.pml");

/// The states multiply, so each run stretches the model in one direction.
const RUNS: [&str; 4] = [
    "READERS=3 DELIVERERS=2 WRITES=1",
    "READERS=1 DELIVERERS=2 WRITES=2",
    "READERS=1 DELIVERERS=1 WRITES=1 RIVALS=1 EVICTIONS=1",
    SMALL,
];
const SMALL: &str = "READERS=1 DELIVERERS=1 WRITES=2 EVICTIONS=1";

/// The steps that can be removed.
const STEPS: [&str; 11] = [
    "WAIT_FOR_POST",
    "REOPENING",
    "CHECK",
    "EXPIRY",
    "NEWS",
    "LAST_READING",
    "GAP",
    "DELETE",
    "RELEASE",
    "DONE_LAST",
    "CAS",
];
/// An assertion on one of these is about what a client reads.
const VALUES: [&str; 3] = ["server", "stand_in", "holds_stale"];

fn run(folder: &Path, command: &mut Command) -> String {
    let output = command.current_dir(folder).output();
    let output = output.unwrap_or_else(|it| panic!("{command:?}: {it}; scripts/test installs it"));
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success(), "{command:?}: {text}");
    text
}

/// Returns the verifier's report. Its folder stays, with the trail of any failure.
fn verify(settings: &str, optimisation: &str) -> String {
    let name = settings.replace([' ', '='], "-");
    let folder = &Path::new(env!("CARGO_TARGET_TMPDIR")).join("model").join(name);
    fs::create_dir_all(folder).unwrap();
    fs::copy(MODEL, folder.join("fleet.pml")).unwrap();
    let defines = settings.split(' ').map(|it| format!("-D{it}"));
    run(folder, Command::new("spin").args(defines).args(["-a", "fleet.pml"]));
    let flags = ["-w", "-DSAFETY", "-DNOREDUCE", "-DNOFAIR", "-DMEMLIM=400", "-o", "pan", "pan.c"];
    run(folder, Command::new("cc").arg(optimisation).args(flags));
    run(folder, Command::new(folder.join("pan")).args(["-E", "-n", "-w22"]))
}

#[test]
fn the_promise_holds_in_every_state() {
    for settings in RUNS {
        let report = verify(settings, "-O1");
        // A search that was cut short reports no errors either.
        let is_whole = !report.contains("not completed") && !report.contains("too small");
        assert!(is_whole && report.contains("errors: 0"), "{settings}: {report}");
        let states = report.lines().find_map(|line| line.trim().strip_suffix(" states, stored"));
        let states: u32 = states.unwrap().parse().unwrap();
        println!("{settings}: {states} states");
        assert!(states > 100_000, "{settings}: {report}");
    }
}

#[test]
fn it_breaks_without_any_one_step() {
    for step in STEPS {
        let report = verify(&format!("{SMALL} WITHOUT_{step}"), "-O0");
        let violation = report.lines().find(|line| line.contains("assertion violated"));
        println!("{step}: {violation:?}");
        let is_stale = |line: &str| VALUES.iter().any(|it| line.contains(it));
        assert!(violation.is_some_and(is_stale), "{step}: {report}");
    }
}
