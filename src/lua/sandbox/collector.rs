//! Collects garbage when the budget asks, so that it can keep that work off a call's time.
//!
//! Lua's own pacing is off: it charges whichever call allocates, and waits for the heap to double
//! however near the limit is. Lua still collects by itself when an allocation fails.

use std::cell::Cell;

use mlua::{Lua, Result, Table};

/// Bytes allocated for each step of a cycle, as in Lua's own pacing.
const STEP: usize = 8 << 10;
/// A step can take a millisecond. Those that are still due are left for the next time.
const MOST_STEPS: usize = 4;
/// Keeps a small heap from being collected all the time.
const LEAST_PAUSE: usize = 64 << 10;

pub(super) struct Collector {
    limit: usize,
    /// The size of the heap at which the next step is due.
    due_at: Cell<usize>,
    /// Weakly holds a table that any collection removes.
    canary: Table,
}

impl Collector {
    pub fn install(lua: &Lua, limit: usize) -> Result<Self> {
        lua.gc_stop();
        let canary = lua.create_table()?;
        canary.set_metatable(Some(lua.create_table_from([("__mode", "v")])?))?;
        let collector = Self { limit, due_at: Cell::new(0), canary };
        collector.pause(lua);
        Ok(collector)
    }

    #[inline]
    pub fn is_due(&self, lua: &Lua) -> bool {
        lua.used_memory() >= self.due_at.get()
    }

    /// Does some of the steps that are due.
    pub fn step(&self, lua: &Lua) {
        let steps = 1 + lua.used_memory().saturating_sub(self.due_at.get()) / STEP;
        let steps = steps.min(MOST_STEPS);
        // Only a finalizer could fail, and scripts have none.
        if (0..steps).any(|_| lua.gc_step().unwrap_or(true)) {
            return self.pause(lua);
        }
        self.due_at.set((self.due_at.get() + steps * STEP).min(lua.used_memory() + STEP));
        self.set_canary(lua);
    }

    pub fn collect_all(&self, lua: &Lua) {
        let _ = lua.gc_collect();
        self.pause(lua);
    }

    /// Whether a failed allocation has made Lua collect since this was last asked.
    pub fn was_forced(&self, lua: &Lua) -> bool {
        let was_forced = self.canary.raw_len() == 0;
        if was_forced {
            self.set_canary(lua);
        }
        was_forced
    }

    /// The next cycle begins when the heap has doubled, or has taken half of the room left.
    fn pause(&self, lua: &Lua) {
        let live = lua.used_memory();
        self.due_at.set(live + live.max(LEAST_PAUSE).min(self.limit.saturating_sub(live) / 2));
        self.set_canary(lua);
    }

    fn set_canary(&self, lua: &Lua) {
        // This fails only in a full heap, where Lua does collect at every allocation.
        let _ = lua.create_table().and_then(|table| self.canary.raw_set(1, table));
    }
}
