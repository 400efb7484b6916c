//! Small histories, each with the breach that it must or must not show.

use super::super::history::{
    Key, Kind, Kind::*, Operation, Outcome, Protocol, Traits, unrepeatable,
};
use super::{Arrivals, check};

/// Operations one after another, numbered from 1. A value of `-` is a miss, and `!` an error.
fn history(steps: &[(Kind, &str)]) -> Vec<Operation> {
    let step = |(id, &(kind, value)): (u64, &(Kind, &str))| Operation {
        id,
        connection: id,
        kind,
        key: match kind {
            Flush => "*".into(),
            Drop => "a:*".into(),
            _ => "a:1".into(),
        },
        sent: 2 * id,
        answered: 2 * id + 1,
        outcome: match value {
            "-" => Outcome::Declined,
            "!" => Outcome::Failed("server is down".into()),
            _ => Outcome::Done,
        },
        value: value.starts_with(|it: char| it.is_ascii_digit()).then(|| value.into()),
        ..Operation::default()
    };
    (1..).zip(steps).map(step).collect()
}

fn calm(steps: &[(Kind, &str)]) -> Vec<Operation> {
    history(steps).into_iter().map(|it| Operation { is_calm: true, ..it }).collect()
}

fn verdict_on(key: Key, history: &[Operation], arrivals: &Arrivals) -> String {
    let name = history.iter().map(|it| &it.key).find(|key| !key.ends_with('*')).unwrap().clone();
    check(history, &[Key { name, ..key }], arrivals).concat().split(':').next().unwrap().into()
}

fn verdict_under(traits: Traits, history: &[Operation]) -> String {
    let arrivals = Arrivals { unrepeatable: (1..9).collect(), ..Arrivals::default() };
    verdict_on(Key { traits, ..Key::default() }, history, &arrivals)
}

fn verdict(history: &[Operation]) -> String {
    verdict_under(Traits::default(), history)
}

#[test]
fn a_value_must_be_current_and_whole() {
    for (second, value, expected) in [
        ((Set, ""), "2", ""),
        ((Set, "!"), "1", ""),
        ((Set, "!"), "2", ""),
        ((Append, ""), "1,2", ""),
        ((Drop, ""), "1", ""),
        ((MarkStale, ""), "1", ""),
        ((Set, ""), "1", "resurrection"),
        ((Delete, ""), "1", "resurrection"),
        ((Flush, ""), "1", "resurrection"),
        ((Append, ""), "1", "resurrection"),
        ((Append, ""), "1,2,2", "repeated"),
        ((Add, "-"), "2", "wrong order"),
        ((Set, ""), "4", "wrong order"),
        ((Set, ""), "9", "wrong reply"),
        ((Delete, ""), "2", "wrong reply"),
    ] {
        let steps = [(Set, ""), second, (Get, value), (Set, "")];
        assert_eq!(verdict(&history(&steps)), expected, "{steps:?}");
    }
    assert_eq!(verdict(&history(&[(Set, ""), (Set, ""), (Cas, "1")])), "resurrection");
    let mut cut_short = history(&[(Set, ""), (Get, "1")]);
    cut_short[0].padding = 2000;
    assert_eq!(verdict(&cut_short), "wrong reply");
}

#[test]
fn a_counter_must_not_fall_back() {
    let read = |value| {
        let mut steps = history(&[(Set, ""), (Incr, "1000000000002"), (Get, value)]);
        steps.iter_mut().for_each(|it| it.key = "a:n".into());
        verdict(&steps)
    };
    assert_eq!([read("1000000000002"), read("1000000000000")], ["", "resurrection"]);
}

#[test]
fn writes_that_overlap_may_land_in_either_order_unless_one_client_sent_both() {
    let mut steps = history(&[(Set, ""), (Set, ""), (Get, "1")]);
    steps[1].sent = steps[0].sent;
    assert_eq!(verdict(&steps), "");
    steps[1].connection = steps[0].connection;
    assert_eq!(verdict(&steps), "resurrection");
}

#[test]
fn routes_decide_what_a_drop_and_an_edit_mean() {
    let dropped = history(&[(Set, ""), (Drop, ""), (Get, "1")]);
    assert_eq!(
        verdict_under(Traits { drops: true, ..Traits::default() }, &dropped),
        "resurrection"
    );
    let moves = Traits { moves: true, ..Traits::default() };
    let mut edited = history(&[(Set, ""), (Get, "1")]);
    edited[1].editions = (0, 1);
    assert_eq!(verdict_under(moves, &edited), "");
    edited[1].editions = (1, 1);
    assert_eq!([verdict(&edited), verdict_under(moves, &edited)], ["", "wrong reply"]);
}

#[test]
fn another_proxy_is_bound_only_without_faults_and_copies() {
    let steps = [(Set, ""), (Set, ""), (Get, "1")];
    let (mut faulty, mut calm) = (history(&steps), calm(&steps));
    let traits = Traits { copies: true, ..Traits::default() };
    let shared = Key { is_shared: true, traits, ..Key::default() };
    assert_eq!(verdict_on(shared, &faulty, &Arrivals::default()), "");
    (faulty[2].proxy, calm[2].proxy) = (1, 1);
    assert_eq!([verdict(&faulty), verdict(&calm)], ["", "resurrection"]);
    assert_eq!(verdict_under(traits, &calm), "");
}

#[test]
fn servers_must_see_a_write_as_often_as_was_promised() {
    let arrived = |kind, unrepeatable: &[u64], stored: &[u64]| {
        let key = Key { traits: Traits { min_writes: 2, ..Traits::default() }, ..Key::default() };
        let arrivals = Arrivals {
            unrepeatable: unrepeatable.into(),
            stored: stored.into(),
            has_borrowed: false,
        };
        verdict_on(key, &history(&[(kind, "")]), &arrivals)
    };
    assert_eq!([arrived(Append, &[1], &[]), arrived(Set, &[], &[1, 1])], ["", ""]);
    assert_eq!(arrived(Append, &[1, 1], &[]), "repeated");
    assert_eq!([arrived(Append, &[], &[]), arrived(Set, &[], &[1])], ["invented", "invented"]);

    for line in ["append k 0 0 2", "ms k 2 C5 MA", "cas k 7 0 2 5", "ms k 2 F7 C5", "ma k D7"] {
        assert_eq!(unrepeatable(line, b",7"), Some(7), "{line}");
    }
    assert_eq!(unrepeatable("add k 7 1800000000 1", b"7"), Some(7));
    for line in ["add k 7 0 1", "set k 7 0 1", "incr ~k 7"] {
        assert_eq!(unrepeatable(line, b"7"), None, "{line}");
    }
}

#[test]
fn without_faults_a_miss_or_an_error_needs_a_reason() {
    let (missed, failed) = ([(Set, ""), (Get, "-")], [(Set, "!")]);
    assert_eq!(verdict(&calm(&missed)), "needless miss");
    assert_eq!(verdict(&calm(&failed)), "needless error");
    for steps in [&missed[..], &failed] {
        assert_eq!(verdict(&history(steps)), "");
        assert_eq!(verdict_under(Traits { refuses: true, ..Traits::default() }, &calm(steps)), "");
    }
    assert_eq!(verdict(&calm(&[(Set, ""), (Flush, ""), (Get, "-")])), "");
    let mut unheard = calm(&[(Set, ""), (Delete, ""), (Get, "1")]);
    unheard[1].outcome = Outcome::Unknown;
    assert_eq!(verdict(&unheard), "resurrection");
}

#[test]
fn the_first_meta_get_of_a_stale_item_wins_and_no_other() {
    let marked = |marks: [char; 2]| {
        let mut steps = calm(&[(Set, ""), (MarkStale, ""), (Get, "1"), (Get, "1")]);
        for (read, mark) in steps[2..].iter_mut().zip(marks) {
            (read.protocol, read.mark) = (Protocol::Meta, Some(mark));
        }
        verdict(&steps)
    };
    assert_eq!(marked(['W', 'Z']), "");
    assert_eq!([['Z', 'Z'], ['Z', 'W'], ['W', 'W']].map(marked), ["wrong reply"; 3]);
}

#[test]
fn two_keys_must_not_have_one_token() {
    let mut steps = history(&[(Gets, ""), (Gets, "")]);
    steps.iter_mut().for_each(|it| it.token = Some(5));
    assert_eq!(verdict(&steps), "");
    steps[1].key = "a:2".into();
    assert_eq!(verdict(&steps), "wrong reply");
}
