//! The model, with a disk: random commands, and a second store started on what a kill would have
//! left after every single write. It may lack an item, and never has one older than a client saw.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use fastrand::Rng;

use super::fake::{Fake, Image, fetch, moment, settings};
use super::{MIB, key};
use crate::store::{Entry, Item, Settings, Store};

const KEYS: usize = 160;

#[derive(Clone, Copy, Default)]
struct Faults {
    short_writes: bool,
    /// Of the files that a kill leaves, and of those in use.
    damage: bool,
    collisions: bool,
    full_after: Option<usize>,
}

/// The `n`th version of a key has the CAS value `n`, from which all else follows.
#[derive(Clone, Default)]
struct History {
    versions: Vec<Option<Item>>,
    /// A reply has shown a client this many.
    seen: usize,
}

struct Model {
    faults: Faults,
    settings: Settings,
    fake: Fake,
    store: Store,
    rng: Rng,
    noise: Vec<u8>,
    keys: Vec<History>,
    /// Replies that wait: their ticket, their key, and how many versions they show.
    held: Vec<(u64, usize, usize)>,
    /// When this process started. Items here have their times in seconds since the first did.
    started: u32,
    now: u32,
    flush_at: Option<u32>,
    kills: usize,
    recovered: usize,
}

impl Model {
    fn open(&self, fake: &Fake, started: u32) -> Store {
        let store = fake.store(self.settings.clone(), moment(started.into(), 2));
        if self.faults.collisions {
            store.log().unwrap().mask.store(0xff << 24, SeqCst);
        }
        store
    }

    fn value(&self, n: usize, item: &Item) -> &[u8] {
        &self.noise[n + item.flags as usize..][..item.len]
    }

    /// The version that an entry holds, which must be whole, and not past its time.
    fn version(&self, n: usize, entry: &Entry, started: u32) -> Option<usize> {
        let item = entry.item()?;
        let expected = self.keys[n].versions[item.cas as usize].unwrap();
        let expires = if item.expires == 0 { 0 } else { item.expires + started };
        assert_eq!(Item { expires, last_access: 0, fetched: false, ..item }, expected);
        assert!(expires == 0 || expires > self.started + self.now);
        assert!(!item.transient || started == self.started);
        assert!(entry.value().collect::<Vec<_>>().concat() == self.value(n, &expected));
        Some(item.cas as usize)
    }

    fn command(&mut self) {
        let (n, kind) = (self.rng.usize(..KEYS), self.rng.u8(..10));
        let (key, cas) = (key(n), self.keys[n].versions.len() as u64);
        let expires = [0, 0, 0, self.now + self.rng.u32(1..20)][self.rng.usize(..4)];
        let mut item = Item { cas, expires, stale: self.rng.bool(), ..Item::default() };
        let mut entry = match kind {
            0..4 => self.store.entry(&key, self.now),
            _ => fetch(&self.store, &key, self.now),
        };
        let found = self.version(n, &entry, self.started);
        assert!(found.is_none_or(|version| version + 1 == cas as usize), "a stale item");
        match (kind, entry.item()) {
            (0, _) => entry.remove(),
            (4, Some(_)) => entry.update(&item),
            (5.., Some(_)) => entry.bump(),
            _ => {
                (item.flags, item.len) = (self.rng.u32(..1000), self.rng.usize(..30_000));
                entry.put(&item, &[self.value(n, &item)]);
            }
        }
        let version = entry.item().map(|item| {
            let expires = if item.expires == 0 { 0 } else { item.expires + self.started };
            Item { expires, last_access: 0, fetched: false, ..item }
        });
        if version.is_none_or(|item| item.cas == cas) {
            self.keys[n].versions.push(version);
        }
        self.held.push((entry.hold().unwrap_or(0), n, self.keys[n].versions.len()));
    }

    fn flush(&mut self, delay: u32) {
        self.store.flush(self.now + delay, self.now);
        self.flush_at = Some(self.started + self.now + delay);
        self.flush_if_due(self.store.hold().unwrap_or(0));
        self.store.commit(moment(self.started.into(), self.now));
    }

    fn flush_if_due(&mut self, ticket: u64) {
        if self.flush_at.take_if(|at| *at <= self.started + self.now).is_some() {
            for (n, history) in self.keys.iter_mut().enumerate() {
                history.versions.push(None);
                self.held.push((ticket, n, history.versions.len()));
            }
        }
    }

    /// Checks every kill since the last call, lets the replies go that may, and checks once more.
    fn check_kills(&mut self) {
        let kills = self.fake.contents.lock().kills.replace(Vec::new());
        kills.into_iter().flatten().for_each(|image| self.check_kill(image));
        let log = self.store.log().unwrap();
        for (_, n, count) in self.held.extract_if(.., |it| log.is_committed(it.0)) {
            self.keys[n].seen = self.keys[n].seen.max(count);
        }
        self.check_kill(self.fake.image());
    }

    fn check_kill(&mut self, mut image: Image) {
        let bytes: usize = image.values().map(|file| file.len()).sum();
        assert!(self.settings.dir.as_ref().unwrap().disk.is_none_or(|disk| bytes <= disk));
        if self.faults.damage {
            damage(&mut image, &mut self.rng);
        }
        let started = self.started + self.now - 2;
        let store = self.open(&Fake::with(image), started);
        for n in 0..KEYS {
            if let Some(version) = self.version(n, &fetch(&store, &key(n), 2), started) {
                assert!(version + 1 >= self.keys[n].seen, "a stale item came back");
                self.recovered += 1;
            }
        }
        self.kills += 1;
    }

    fn restart(&mut self, is_clean: bool) {
        if is_clean {
            self.store.save(|| moment(self.started.into(), self.now));
        }
        self.check_kills();
        let log = self.store.log().unwrap();
        // A store that starts empty has forgotten its delayed flush too.
        if log.has_failed() || !(is_clean || self.settings.dir.as_ref().unwrap().disk.is_some()) {
            self.flush_at = None;
        }
        (self.started, self.now) = (self.started + self.now - 2, 2);
        self.store = self.open(&self.fake, self.started);
        self.held.clear();
        // A write whose reply never left may be undone.
        for (n, history) in self.keys.iter_mut().enumerate() {
            if history.seen < history.versions.len() {
                let key = key(n);
                let mut entry = self.store.entry(&key, 2);
                entry.remove();
                history.versions.push(None);
                self.held.push((entry.hold().unwrap_or(0), n, history.versions.len()));
            }
        }
    }

    fn step(&mut self, step: usize) {
        (0..12).for_each(|_| self.command());
        let log = self.store.log().unwrap().clone();
        match self.rng.u8(..8) {
            0 | 1 => self.store.commit(moment(self.started.into(), self.now)),
            2 => log.write(false),
            3 => log.write(true),
            4 => _ = self.store.load(self.now),
            5 if self.faults.damage => {
                let files = &mut self.fake.contents.lock().files;
                let items =
                    files.iter_mut().filter(|it| it.0.ends_with("items") && it.1.len() > 12);
                items
                    .take(3)
                    .for_each(|(_, file)| flip(Arc::<Vec<u8>>::make_mut(file), &mut self.rng));
            }
            _ => {}
        }
        if log.has_failed() {
            assert!(self.store.discard());
        }
        match step {
            50 | 78 => self.flush(step as u32 % 25),
            30 | 80 => self.restart(false),
            40 | 100 => self.restart(true),
            _ => {}
        }
        self.check_kills();
        if step.is_multiple_of(3) {
            self.now += 1;
            self.flush_if_due(0);
        }
    }
}

fn flip(file: &mut [u8], rng: &mut Rng) {
    file[rng.usize(..file.len())] ^= 1 << rng.u8(..8);
}

fn damage(image: &mut Image, rng: &mut Rng) {
    let names = Vec::from_iter(image.iter().filter(|it| !it.1.is_empty()).map(|it| it.0.clone()));
    let Some(name) = rng.choice(names) else { return };
    let file = Arc::make_mut(image.get_mut(&name).unwrap());
    match rng.u8(..4) {
        0 => file.truncate(rng.usize(..file.len())),
        1 => _ = image.remove(&name),
        _ => flip(file, rng),
    }
}

fn run(seed: u64, disk: Option<usize>, faults: Faults) {
    let (mut rng, mut noise, fake) = (Rng::with_seed(seed), vec![0; 32_000], Fake::default());
    rng.fill(&mut noise);
    fake.contents.lock().short = faults.short_writes.then_some(20_011);
    fake.contents.lock().writes_left = faults.full_after;
    let mut model = Model {
        faults,
        settings: settings(MIB, disk),
        store: super::store(2 * MIB),
        fake,
        rng,
        noise,
        keys: vec![History::default(); KEYS],
        held: Vec::new(),
        started: 0,
        now: 2,
        flush_at: None,
        kills: 0,
        recovered: 0,
    };
    model.store = model.open(&model.fake, 0);
    (0..120).for_each(|step| model.step(step));
    let (kills, recovered) = (model.kills, model.recovered);
    assert!(kills > 150 && recovered > 100, "{recovered} items after {kills} kills");
    assert_eq!(model.store.log().unwrap().has_failed(), faults.full_after.is_some());
}

#[test]
fn no_kill_brings_back_a_stale_item() {
    run(1, Some(2 * MIB), Faults::default());
}

#[test]
fn nor_without_a_tier() {
    run(2, None, Faults::default());
}

#[test]
fn nor_with_short_writes() {
    run(3, Some(2 * MIB), Faults { short_writes: true, ..Faults::default() });
}

#[test]
fn nor_with_flipped_bits_and_truncated_or_missing_files() {
    run(4, Some(2 * MIB), Faults { damage: true, ..Faults::default() });
}

#[test]
fn nor_when_fingerprints_collide() {
    run(5, Some(2 * MIB), Faults { collisions: true, ..Faults::default() });
}

#[test]
fn nor_when_the_disk_fills_up() {
    run(6, Some(2 * MIB), Faults { full_after: Some(150), ..Faults::default() });
}
