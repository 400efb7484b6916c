use super::Action::*;
use super::Event::*;
use super::State::*;
use super::Task::*;
use super::*;

/// The time in milliseconds, the event, and the state and actions that must follow.
type Step = (u64, Event, State, Vec<Action>);

const RULES: Rules = Rules {
    max_failures: 3,
    probe_interval: Duration::from_secs(1),
    rejoin: Rejoin::Serve,
    down_if_slow: false,
};
const TIMEOUT: Event = Failed { refused: false };
const REFUSED: Event = Failed { refused: true };
const IDLE: Event = Idle { jitter: 1.0 };
const DELIVERED: Event = Delivered { took_all: true };
const DOWN: State = Down { probe_at: None };
const RETURNING: State = Returning { emptied: false };
const EMPTIED: State = Returning { emptied: true };

fn ms(millis: u64) -> Time {
    Time(millis * 1000)
}

fn tell(ids: &[u64]) -> Vec<Action> {
    vec![Start(TellStandIns(ids.iter().copied().map(ServerId).collect()))]
}

fn overflowed(ids: &[u64]) -> Event {
    Overflowed { stand_ins: ids.iter().copied().map(ServerId).collect() }
}

fn goes_down(now: u64, event: Event) -> Step {
    (now, event, DOWN, vec![ReportDown, WakeKeeper])
}

fn sleeps(now: u64, event: Event, until: u64) -> Step {
    (now, event, Down { probe_at: Some(ms(until)) }, vec![Start(SleepUntil(ms(until)))])
}

fn probes(now: u64, event: Event) -> Step {
    (now, event, RETURNING, vec![Start(Probe)])
}

/// The rest of a visit that finds all well.
fn returns(now: u64) -> Vec<Step> {
    vec![
        (now, Replied, RETURNING, vec![]),
        (now, Probed, RETURNING, vec![Start(Deliver)]),
        (now, DELIVERED, RETURNING, tell(&[])),
        (now, StandInsTold, Up, vec![ReportUp, WakeKeeper]),
    ]
}

/// The server is out for a flush, and has just been given it.
fn flushed() -> Vec<Step> {
    vec![
        goes_down(0, FlushMissed(ms(0))),
        probes(1, VisitNow),
        (1, Probed, RETURNING, vec![Start(Flush(ms(0)))]),
        (1, Flushed { emptied: true }, EMPTIED, vec![Start(Deliver)]),
    ]
}

fn check(rejoin: Rejoin, cases: Vec<(&str, Vec<Step>)>) {
    check_under(Rules { rejoin, ..RULES }, cases);
}

fn check_under(rules: Rules, cases: Vec<(&str, Vec<Step>)>) {
    for (name, steps) in cases {
        let mut machine = Machine::default();
        for (index, (now, event, state, expected)) in steps.into_iter().enumerate() {
            let actions = machine.handle(event.clone(), ms(now), &rules);
            assert_eq!((machine.state, actions), (state, expected), "{name}: {index}, {event:?}");
        }
    }
}

#[test]
#[rustfmt::skip]
fn failures_and_visits() {
    check(Rejoin::Serve, vec![
        ("a healthy server is left alone", vec![(0, Replied, Up, vec![]), (0, IDLE, Up, vec![])]),
        ("a refusal is enough, and is reported once", vec![
            goes_down(0, REFUSED),
            (0, REFUSED, DOWN, vec![]),
            (0, Replied, DOWN, vec![]),
            (0, Owed, DOWN, vec![]),
        ]),
        ("only failures in a row count", vec![
            (0, TIMEOUT, Suspect, vec![WakeKeeper]),
            (0, TIMEOUT, Suspect, vec![]),
            (0, Replied, Up, vec![]),
            (0, TIMEOUT, Suspect, vec![]),
            (0, TIMEOUT, Suspect, vec![]),
            goes_down(0, TIMEOUT),
        ]),
        ("a suspect is probed at once, and again after a rest", vec![
            (0, TIMEOUT, Suspect, vec![WakeKeeper]),
            (0, IDLE, Suspect, vec![Start(Probe)]),
            (5, VisitFailed, Suspect, vec![]),
            (5, IDLE, Suspect, vec![Start(SleepUntil(ms(105)))]),
            (105, IDLE, Suspect, vec![Start(Probe)]),
        ]),
        ("a key that is owed during a pass gets the next", vec![
            (0, Owed, Up, vec![WakeKeeper]),
            (0, IDLE, Up, vec![Start(Deliver)]),
            (0, Owed, Up, vec![WakeKeeper]),
            (0, DELIVERED, Up, vec![]),
            (0, IDLE, Up, vec![Start(Deliver)]),
            (0, DELIVERED, Up, vec![]),
            (0, IDLE, Up, vec![]),
        ]),
        ("refused deletes are tried again after a rest", vec![
            (0, VisitNow, Up, vec![Start(Deliver)]),
            (0, Delivered { took_all: false }, Up, vec![]),
            (0, IDLE, Up, vec![Start(SleepUntil(ms(100)))]),
            (100, IDLE, Up, vec![Start(Deliver)]),
        ]),
        ("a visit that began in service brings no server back", vec![
            (0, VisitNow, Up, vec![Start(Deliver)]),
            goes_down(0, REFUSED),
            (0, DELIVERED, DOWN, vec![]),
        ]),
        ("a return is followed by one more pass", [
            vec![goes_down(0, REFUSED), probes(0, VisitNow), (0, IDLE, RETURNING, vec![])],
            returns(0),
            vec![(0, IDLE, Up, vec![Start(Deliver)])],
        ].concat()),
        ("a late failure leaves a returning server suspect", vec![
            goes_down(0, REFUSED),
            probes(0, VisitNow),
            (0, Replied, RETURNING, vec![]),
            (0, TIMEOUT, RETURNING, vec![]),
            (0, DELIVERED, RETURNING, tell(&[])),
            (0, StandInsTold, Suspect, vec![ReportUp, WakeKeeper]),
        ]),
        ("a full log is reported once for each outage", [
            vec![
                goes_down(0, REFUSED),
                (0, overflowed(&[7]), DOWN, vec![ReportFullLog(Rejoin::Serve)]),
                (0, overflowed(&[7]), DOWN, vec![]),
                probes(0, VisitNow),
            ],
            returns(0),
            vec![(0, overflowed(&[]), Up, vec![ReportFullLog(Rejoin::Serve)])],
        ].concat()),
    ]);
}

#[test]
#[rustfmt::skip]
fn probes_back_off() {
    let fails = |now, next| {
        vec![probes(now, IDLE), (now, VisitFailed, DOWN, vec![WakeKeeper]), sleeps(now, IDLE, next)]
    };
    let first = || vec![goes_down(0, REFUSED), sleeps(0, IDLE, 1000)];
    let back = || [first(), vec![probes(1000, IDLE)], returns(1000)].concat();
    check(Rejoin::Serve, vec![
        ("the wait doubles up to eight intervals", [
            first(), fails(1000, 3000), fails(3000, 7000), fails(7000, 15_000), fails(15_000, 23_000),
        ].concat()),
        ("jitter takes off up to a fifth", vec![
            goes_down(0, REFUSED),
            sleeps(0, Idle { jitter: 0.0 }, 800),
        ]),
        ("waking early changes nothing", [first(), vec![sleeps(999, IDLE, 1000)]].concat()),
        ("a relapse waits longer", [
            back(), vec![goes_down(9000, REFUSED), sleeps(9000, IDLE, 11_000)],
        ].concat()),
        ("eight good intervals are a fresh start", [
            back(), vec![goes_down(9001, REFUSED), sleeps(9001, IDLE, 10_001)],
        ].concat()),
    ]);
}

#[test]
#[rustfmt::skip]
fn slow_servers() {
    use Finding::*;
    let finds = |times, finding, state| vec![(0, Surveyed(finding), state, vec![]); times];
    check(Rejoin::Serve, vec![
        ("it stays in service, and is probed only for want of traffic", [finds(3, Lagging, Up), vec![
            (0, Surveyed(Unmeasured), Up, vec![]),
            (0, Surveyed(Lagging), Up, vec![ReportSlow(true)]),
            (0, IDLE, Up, vec![]),
            (0, Surveyed(Unmeasured), Up, vec![WakeKeeper]),
            (0, IDLE, Up, vec![Start(Probe)]),
        ], finds(7, KeepingUp, Up), vec![
            (0, Surveyed(KeepingUp), Up, vec![ReportSlow(false)]),
        ]].concat()),
        ("one that is down is not slow", [finds(3, Lagging, Up), vec![
            (0, Surveyed(Lagging), Up, vec![ReportSlow(true)]),
            (0, REFUSED, DOWN, vec![ReportSlow(false), ReportDown, WakeKeeper]),
        ], finds(9, Lagging, DOWN)].concat()),
    ]);
    check_under(Rules { down_if_slow: true, ..RULES }, vec![
        ("it is out until its probes keep up", [finds(3, Lagging, Up), vec![
            (0, Surveyed(Lagging), DOWN, vec![ReportSlow(true), ReportDown, WakeKeeper]),
            sleeps(0, IDLE, 250),
            probes(250, IDLE),
            (250, Probed, DOWN, vec![WakeKeeper]),
        ], finds(7, KeepingUp, DOWN), vec![
            (300, Surveyed(KeepingUp), DOWN, vec![ReportSlow(false)]),
            sleeps(300, IDLE, 1300),
            probes(1300, IDLE),
        ], returns(1300)].concat()),
        ("a proxy that stops delivers to it all the same", [finds(3, Lagging, Up), vec![
            (0, Surveyed(Lagging), DOWN, vec![ReportSlow(true), ReportDown, WakeKeeper]),
            probes(0, VisitNow),
        ], returns(0)].concat()),
    ]);
}

#[test]
#[rustfmt::skip]
fn flushes() {
    let full = || ReportFullLog(Rejoin::Flush);
    check(Rejoin::Flush, vec![
        ("the earliest flush is the one that is owed", vec![
            goes_down(0, FlushMissed(ms(50))),
            (0, FlushMissed(ms(20)), DOWN, vec![]),
            (0, FlushMissed(ms(90)), DOWN, vec![]),
            probes(0, VisitNow),
            (0, Probed, RETURNING, vec![Start(Flush(ms(20)))]),
        ]),
        ("a full log flushes the server and its stand-ins", vec![
            (5, overflowed(&[9, 7]), DOWN, vec![full(), ReportDown, WakeKeeper]),
            (6, overflowed(&[7]), DOWN, vec![]),
            probes(7, VisitNow),
            (7, Probed, RETURNING, vec![Start(Flush(ms(5)))]),
            (7, Flushed { emptied: true }, EMPTIED, vec![Start(Deliver)]),
            (7, DELIVERED, EMPTIED, tell(&[7, 9])),
            (7, StandInsTold, Up, vec![ReportUp, WakeKeeper]),
        ]),
        ("a flush that is missed during the visit keeps it out", vec![
            goes_down(0, REFUSED),
            probes(0, VisitNow),
            (0, Probed, RETURNING, vec![Start(Deliver)]),
            (0, FlushMissed(ms(0)), RETURNING, vec![]),
            (0, DELIVERED, RETURNING, tell(&[])),
            (0, StandInsTold, DOWN, vec![WakeKeeper]),
        ]),
        ("unless it has just been emptied", [flushed(), vec![
            (2, overflowed(&[7]), EMPTIED, vec![full()]),
            (2, DELIVERED, EMPTIED, tell(&[7])),
            (2, StandInsTold, Up, vec![ReportUp, WakeKeeper]),
        ]].concat()),
        ("which does not cover a flush with a delay", [flushed(), vec![
            (2, FlushMissed(ms(3)), EMPTIED, vec![]),
            (2, DELIVERED, EMPTIED, tell(&[])),
            (2, StandInsTold, DOWN, vec![WakeKeeper]),
        ]].concat()),
        ("nor a stand-in that has not been told", [flushed(), vec![
            (2, DELIVERED, EMPTIED, tell(&[])),
            (2, overflowed(&[7]), EMPTIED, vec![full()]),
            (2, StandInsTold, DOWN, vec![WakeKeeper]),
        ]].concat()),
    ]);
}
