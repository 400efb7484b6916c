//! Decides which items deserve their memory: those likeliest to be read, for their size.
//!
//! An item's *history* is how often it has been read, and how long ago. The policy measures the
//! rate at which items with each history are being read. That rate over an item's size is its
//! *worth*. A *hand* goes round the items and evicts those whose worth is below a *bar*, which
//! moves so that a steady share of them fall short.
//!
//! Rates, sizes and the bar are logarithms, in *steps* of a sixteenth of a doubling. This file is
//! arithmetic alone: the miss-ratio curve and `benches/eviction.rs` run it too.

/// Ages are in ticks: this many pass while the cache takes in as many new bytes as it holds.
const TICKS_PER_FILL: usize = 5;
const COUNTS: u8 = 8;
const AGES: u8 = 32;
/// The hand trades an age above this for a lower count, so that it never wraps around.
const OLDEST: u8 = 21;
/// Ticks wait for the hand.
const MOST_TICKS_PER_LAP: u8 = 5;
/// Ages are measured in groups: 0, 1, 2 to 3, 4 to 7 and so on.
const AGE_GROUPS: usize = 6;
/// What each tick leaves of the measurements.
const FADE: f32 = 0.7;
/// A rate is mostly a guess until this many reads have been seen.
const GUESSED_READS: f32 = 4.0;
/// The guess is the rate of the next younger group times this, for unread items and for the rest.
const GUESSED_DECLINE: [f32; 2] = [0.5, 0.8];
/// Whatever is measured, a young item ranks this far above an unread one once it is read, and no
/// lower for more reads. Otherwise those that have only just been read would seem the least wanted.
const STEPS_FOR_A_READ: i32 = 8;
/// Size counts for at most a factor of four from the mean, so that no size is shut out.
const MOST_STEPS_FOR_SIZE: i32 = 32;
pub const WORTHLESS: i32 = i32::MIN;
/// The hand spares this many items for each that it evicts.
const SPARED_PER_VICTIM: f64 = 15.0;
/// How far the bar rises in a lap that finds no victim.
const STEPS_PER_LAP: f64 = 4.0;
/// An item is abandoned once it has been idle for as long as this many ticks now take. Otherwise
/// what was popular before a quiet spell would outlast the first burst after it.
const ABANDONED_TICKS: u32 = 64;

/// Five bits for the tick of the last use, and three that count reads.
#[derive(Clone, Copy, Default, PartialEq, Debug)]
pub struct History(pub u8);

impl History {
    pub fn count(self) -> u8 {
        self.0 % COUNTS
    }
}

/// The items of one count and one group of ages.
#[derive(Clone, Copy, Default)]
struct Group {
    reads: f32,
    /// The reads that they would have had, were all items read equally often.
    fair_share: f32,
    reads_this_tick: u32,
    rate: i32,
}

#[derive(Clone)]
pub struct Policy {
    pub items: usize,
    pub bytes: usize,
    /// Until then there is nothing to measure, and items go as the hand meets them: oldest first.
    has_seen_a_read: bool,
    /// For unread items, and for the rest. Those stand still while nothing is read, as in a scan.
    ticks: [u8; 2],
    ticks_this_lap: u8,
    met_this_lap: usize,
    bytes_this_tick: usize,
    ticked_at: u32,
    /// How long the last two ticks took. One of them may span a quiet spell.
    tick_seconds: [u32; 2],
    bar: f64,
    groups: [[Group; AGE_GROUPS]; COUNTS as usize],
    items_by_history: [u32; 256],
}

impl Default for Policy {
    fn default() -> Self {
        let mut policy = Self {
            items: 0,
            bytes: 0,
            has_seen_a_read: false,
            ticks: [0; 2],
            ticks_this_lap: 0,
            met_this_lap: 0,
            bytes_this_tick: 0,
            ticked_at: 0,
            tick_seconds: [u32::MAX; 2],
            bar: 0.0,
            groups: Default::default(),
            items_by_history: [0; _],
        };
        policy.measure();
        policy
    }
}

impl Policy {
    /// The history of an item that is stored in place of another.
    pub fn replacing(&self, old: History) -> History {
        self.history(old.count(), 0)
    }

    /// The history of a key that is new, or that left lately with this count. Such a key has most
    /// likely been missed, which is a read.
    pub fn arriving(&self, count: Option<u8>) -> History {
        self.history(count.map_or(0, |count| count - count / 4 + 1), 0)
    }

    pub fn enter(&mut self, history: History, bytes: usize) {
        self.items_by_history[usize::from(history.0)] += 1;
        (self.items, self.bytes) = (self.items + 1, self.bytes + bytes);
    }

    pub fn leave(&mut self, history: History, bytes: usize) {
        self.items_by_history[usize::from(history.0)] -= 1;
        (self.items, self.bytes) = (self.items - 1, self.bytes - bytes);
    }

    /// Counts a read, and returns the item's history after it.
    #[inline]
    pub fn read(&mut self, history: History) -> History {
        if history == self.hottest() {
            return history;
        }
        let (count, age) = (history.count(), self.age(history));
        let group = self.group(count, age);
        group.reads_this_tick = group.reads_this_tick.saturating_add(1);
        self.has_seen_a_read = true;
        let forgotten = (count * age + AGES / 2) / AGES;
        self.change(history, self.history(count - forgotten + 1, 0))
    }

    /// Counts the bytes of a key that was absent, in a cache of this capacity.
    pub fn take_in(&mut self, bytes: usize, capacity: usize, now: u32) {
        self.bytes_this_tick += bytes;
        if self.bytes_this_tick < capacity / TICKS_PER_FILL {
            return;
        }
        self.bytes_this_tick = 0;
        let was_read = self.measure();
        if self.ticks_this_lap < MOST_TICKS_PER_LAP {
            self.ticks_this_lap += 1;
            self.ticks = [(self.ticks[0] + 1) % AGES, (self.ticks[1] + u8::from(was_read)) % AGES];
        }
        self.tick_seconds = [self.tick_seconds[1], now.saturating_sub(self.ticked_at)];
        self.ticked_at = now;
    }

    /// The hand meets an item. Returns its history from now on.
    #[inline]
    pub fn meet(&mut self, history: History) -> History {
        self.met_this_lap += 1;
        if self.met_this_lap >= self.items {
            (self.met_this_lap, self.ticks_this_lap) = (0, 0);
        }
        if self.age(history) <= OLDEST {
            return history;
        }
        self.change(history, self.history(history.count().saturating_sub(1), AGES / 2))
    }

    #[inline]
    pub fn worth(&self, history: History, bytes: usize, idle_seconds: u32) -> i32 {
        let is_abandoned = self.tick_seconds.iter().any(|&it| idle_seconds / ABANDONED_TICKS > it);
        if is_abandoned || !self.has_seen_a_read {
            return WORTHLESS;
        }
        let groups = &self.groups[usize::from(history.count())];
        let rate = match self.age(history) {
            // No count can show how hot these are, so their size is not held against them.
            0 if history == self.hottest() => groups[1].rate + MOST_STEPS_FOR_SIZE,
            // Their own rate includes bursts of reads that are over by the time the hand comes.
            0 => groups[1].rate,
            age => groups[group_of(age)].rate,
        };
        let for_size = steps(self.bytes as f32) - steps(bytes as f32 * self.items as f32);
        rate + for_size.clamp(-MOST_STEPS_FOR_SIZE, MOST_STEPS_FOR_SIZE)
    }

    /// Whether the hand evicts an item of this worth.
    #[inline]
    pub fn condemns(&mut self, worth: i32) -> bool {
        let is_short = f64::from(worth) <= self.bar;
        // Such items say nothing of where the bar should be for the others.
        if worth != WORTHLESS {
            let change = if is_short { -SPARED_PER_VICTIM } else { 1.0 };
            self.bar += change * STEPS_PER_LAP / self.items as f64;
        }
        is_short
    }

    /// Its reads are not measured, so that cores can share a hot item without writing to memory.
    fn hottest(&self) -> History {
        self.history(COUNTS - 1, 0)
    }

    fn history(&self, count: u8, age: u8) -> History {
        let tick = self.ticks[usize::from(count > 0)].wrapping_sub(age) % AGES;
        History(tick * COUNTS + count.min(COUNTS - 1))
    }

    fn age(&self, history: History) -> u8 {
        self.ticks[usize::from(history.count() > 0)].wrapping_sub(history.0 / COUNTS) % AGES
    }

    fn group(&mut self, count: u8, age: u8) -> &mut Group {
        &mut self.groups[usize::from(count)][group_of(age)]
    }

    fn change(&mut self, from: History, to: History) -> History {
        self.items_by_history[usize::from(from.0)] -= 1;
        self.items_by_history[usize::from(to.0)] += 1;
        to
    }

    /// Rates are shares of all reads, so a spell without hits, such as a scan, changes no rank.
    /// Returns whether there were any.
    fn measure(&mut self) -> bool {
        let mut reads = 0.0;
        for group in self.groups.as_flattened_mut() {
            let recent = std::mem::take(&mut group.reads_this_tick) as f32;
            reads += recent;
            (group.reads, group.fair_share) =
                (group.reads * FADE + recent, group.fair_share * FADE);
        }
        let (reads_per_item, hottest) = (reads / self.items.max(1) as f32, self.hottest());
        for history in (0..=u8::MAX).map(History).filter(|history| *history != hottest) {
            let items = self.items_by_history[usize::from(history.0)] as f32;
            self.group(history.count(), self.age(history)).fair_share += items * reads_per_item;
        }
        for (count, groups) in self.groups.iter_mut().enumerate() {
            let mut guess = (count as f32 + 0.5) / 4.0;
            for group in groups {
                let rate =
                    (group.reads + GUESSED_READS) / (group.fair_share + GUESSED_READS / guess);
                (group.rate, guess) = (steps(rate), rate * GUESSED_DECLINE[count.min(1)]);
            }
        }
        for count in 1..self.groups.len() {
            let least = self.groups[count - 1][1].rate + STEPS_FOR_A_READ * i32::from(count == 1);
            self.groups[count][1].rate = self.groups[count][1].rate.max(least);
        }
        // Most victims are new and unread, so the bar stays steadiest if it is reckoned from those.
        let base = self.group(0, 1).rate;
        self.groups.as_flattened_mut().iter_mut().for_each(|group| group.rate -= base);
        reads > 0.0
    }
}

fn group_of(age: u8) -> usize {
    (u8::BITS - age.leading_zeros()) as usize
}

/// A float's exponent and first four bits are its logarithm in steps, to within one and a half.
fn steps(value: f32) -> i32 {
    (value.to_bits() >> 19) as i32
}
