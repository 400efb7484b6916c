//! Stops a call that runs too long or runs out of memory.
//!
//! The meter belongs to the innermost call in progress, which saves its caller's and puts it back.
//! Once a meter is `Stopped` it stays so: every later check fails, and so does the call, whatever
//! the script did with the error. Calls inside one another share a stopwatch, which counts CPU
//! time. Collecting garbage is excused, since any earlier call may have made it.
//!
//! A call runs with no hook and no look at the clock until the [alarm](Alarm) rings in it. From then
//! on it is timed, and checked at each ring and every few instructions.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::pin;
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use mlua::{
    Error, FromLuaMulti, HookTriggers, IntoLuaMulti, Lua, Result, Table, Thread, Value, VmState,
    WeakLua,
};

use super::Limits;
use super::collector::Collector;
use super::describe::{Located, describe, lost_its_place, place_of};
use super::stopwatch::{GRAIN, Stopwatch};
use crate::sys::{self, Alarm, Bell};

/// Instructions between looks at the clock, once the alarm has rung in a call.
const HOOK_INTERVAL: u16 = 256;
/// A call collects garbage for this long, or for a quarter of its limit, and leaves the rest to others.
const MOST_EXCUSED: Duration = Duration::from_millis(8);

#[derive(Clone, Copy)]
enum Meter {
    Idle,
    /// The clock starts at the first check, so most short calls never read it.
    Armed,
    /// Until this much time has been charged.
    Running(Duration),
    Stopped,
}

/// The time of the outermost call or poll in progress.
#[derive(Clone, Copy, Default)]
struct Account {
    /// The stopwatch's latest reading.
    reading: Duration,
    excused: Duration,
    /// One whole collection is excused, however long it takes.
    has_filled_heap: bool,
}

/// Runs calls into one state under its limits. Does not keep the state alive.
#[derive(Clone)]
pub struct Budget(Rc<Shared>);

struct Shared {
    lua: WeakLua,
    memory: usize,
    /// Raised for the length of a load.
    time: Cell<Duration>,
    meter: Cell<Meter>,
    bell: Rc<Bell>,
    has_stopped: Cell<bool>,
    stopwatch: Stopwatch,
    account: Cell<Account>,
    collector: Collector,
    /// Why the meter is `Stopped`.
    verdict: RefCell<String>,
    /// Lua reports no line for a failed allocation, so we keep the last one seen near the limit.
    hungry_place: Cell<Option<String>>,
    /// The loaded file, blamed when no line is known.
    file: RefCell<String>,
    /// Every metatable that the script has set, as weak keys.
    metatables: Table,
}

impl Budget {
    /// The limit on time holds while the alarm is kept.
    pub(super) fn install(lua: &Lua, limits: Limits) -> Result<(Budget, Alarm)> {
        let metatables = lua.create_table()?;
        metatables.set_metatable(Some(lua.create_table_from([("__mode", "k")])?))?;
        let budget = Budget(Rc::new(Shared {
            lua: lua.weak(),
            memory: limits.memory,
            time: Cell::new(limits.time),
            meter: Cell::new(Meter::Idle),
            bell: Rc::default(),
            has_stopped: Cell::default(),
            stopwatch: Stopwatch::default(),
            account: Cell::default(),
            collector: Collector::install(lua, limits.memory)?,
            verdict: RefCell::default(),
            hungry_place: Cell::default(),
            file: RefCell::default(),
            metatables,
        }));
        let hooked = budget.clone();
        // A coroutine is born with this hook, and keeps it until the alarm has watched it once.
        let triggers = HookTriggers::new().every_nth_instruction(HOOK_INTERVAL.into());
        lua.set_global_hook(triggers, move |lua, _| hooked.hook(lua).map(|()| VmState::Continue))?;
        let alarm = Alarm::start(lua, budget.0.bell.clone())
            .map_err(|error| Error::runtime(format!("cannot start the script's timer: {error}")))?;
        Ok((budget, alarm))
    }

    fn hook(&self, lua: &Lua) -> Result<()> {
        self.0.bell.hook_every(HOOK_INTERVAL);
        if !self.0.stopwatch.is_started() {
            // One slow instruction may have taken several rings.
            self.0.stopwatch.start_exactly(sys::tick() * self.rings().saturating_sub(1));
            if matches!(self.0.meter.get(), Meter::Armed) {
                self.begin(Duration::ZERO);
            }
        }
        self.check(lua)
    }

    /// How often the alarm has rung in the latest `run` or `resume`.
    #[inline]
    pub fn rings(&self) -> u32 {
        self.0.bell.rings()
    }

    /// After a call that was stopped, collects what it left due, with pauses for other clients.
    /// Garbage would otherwise pile up from call to call, until Lua had to collect it all at once.
    pub async fn clean_up(&self) {
        while self.0.has_stopped.get() && self.collect_some() {
            tokio::task::yield_now().await;
        }
        self.0.has_stopped.set(false);
    }

    /// Returns whether any collecting was due.
    #[inline]
    fn collect_some(&self) -> bool {
        let lua = self.0.lua.try_upgrade().filter(|lua| self.0.collector.is_due(lua));
        lua.map(|lua| self.0.collector.step(&lua)).is_some()
    }

    /// Resumes a coroutine within the alarm's reach. For use inside `run_async`.
    #[inline]
    pub fn resume<R: FromLuaMulti>(&self, thread: &Thread, with: impl IntoLuaMulti) -> Result<R> {
        self.0.bell.watch(Some(thread), || thread.resume(with))
    }

    /// Runs one synchronous call under a fresh time limit.
    #[inline]
    pub fn run<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let outer = self.enter();
        let result = self.0.bell.watch(None, call);
        self.settle(self.0.meter.replace(outer), result)
    }

    /// Runs a future that resumes coroutines under one time limit, counting only the time inside its polls.
    pub async fn run_async<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let (mut call, mut spent) = (pin!(call), Duration::ZERO);
        poll_fn(|context| {
            let outer = self.enter();
            if !spent.is_zero() && matches!(outer, Meter::Idle) {
                self.0.stopwatch.start_exactly(Duration::ZERO);
            }
            let began = self.charged_if_timed();
            let mut deadline = (began + self.0.time.get()).saturating_sub(spent);
            // A call that another is waiting on runs on that one's time too.
            if let Meter::Running(outer) = outer {
                deadline = deadline.min(outer);
            }
            self.0.meter.set(Meter::Running(deadline));
            let poll = call.as_mut().poll(context);
            match (poll, self.0.meter.replace(outer)) {
                (Poll::Ready(result), meter) => Poll::Ready(self.settle(meter, result)),
                (Poll::Pending, Meter::Stopped) => Poll::Ready(Err(self.stopped())),
                (Poll::Pending, _) => {
                    // The alarm will ring in a later poll, and the hook then names the line.
                    spent += self.charged_if_timed().saturating_sub(began);
                    Poll::Pending
                }
            }
        })
        .await
    }

    /// As `run`, with a time limit of `least` or more.
    pub(super) fn run_load<T>(
        &self,
        file: &str,
        least: Duration,
        call: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.0.file.replace(file.to_owned());
        let usual = self.0.time.replace(self.0.time.get().max(least));
        let result = self.run(|| {
            self.0.bell.hook_every(HOOK_INTERVAL);
            call()
        });
        self.0.time.set(usual);
        result
    }

    /// Arms the meter, and returns that of the enclosing call.
    #[inline]
    fn enter(&self) -> Meter {
        let outer = self.0.meter.replace(Meter::Armed);
        if matches!(outer, Meter::Idle) {
            // Quick calls meet no hook, so their garbage is collected here.
            self.collect_some();
            self.0.stopwatch.reset();
            self.0.account.take();
        }
        outer
    }

    fn begin(&self, charged: Duration) {
        self.0.hungry_place.take();
        self.0.meter.set(Meter::Running(charged + self.0.time.get()));
    }

    /// As `charged`, but does not start the stopwatch.
    #[inline]
    fn charged_if_timed(&self) -> Duration {
        let lua = self.0.stopwatch.is_started().then(|| self.0.lua.try_upgrade()).flatten();
        lua.map_or(Duration::ZERO, |lua| self.charged(&lua))
    }

    fn may_collect(&self, account: &Account) -> bool {
        account.excused < MOST_EXCUSED.max(self.0.time.get() / 4)
    }

    /// The time so far, less what is excused.
    fn charged(&self, lua: &Lua) -> Duration {
        let (mut account, reading) = (self.0.account.get(), self.0.stopwatch.read());
        let stretch = reading.saturating_sub(account.reading);
        // A collection that Lua forces cannot be timed apart from the script around it.
        if stretch > GRAIN
            && (!account.has_filled_heap || self.may_collect(&account))
            && self.0.collector.was_forced(lua)
        {
            account.has_filled_heap = true;
            account.excused += stretch;
        }
        self.0.account.set(Account { reading, ..account });
        reading.saturating_sub(account.excused)
    }

    /// Collects all garbage, or else takes a few steps.
    fn excuse(&self, lua: &Lua, is_whole: bool) {
        self.charged(lua);
        if is_whole {
            self.0.collector.collect_all(lua)
        } else {
            self.0.collector.step(lua)
        }
        let (mut account, reading) = (self.0.account.get(), self.0.stopwatch.read());
        if self.may_collect(&account) || !account.has_filled_heap {
            account.has_filled_heap |= is_whole;
            account.excused += reading.saturating_sub(account.reading);
        }
        self.0.account.set(Account { reading, ..account });
    }

    fn tidy(&self, lua: &Lua) {
        if self.0.collector.is_due(lua) && self.may_collect(&self.0.account.get()) {
            self.excuse(lua, false);
        }
    }

    /// As `check`, and clears away any garbage in the way of building a string of `len` bytes.
    /// Lua builds one in a buffer, which fails without collecting, and then copies it.
    pub(super) fn make_room(&self, lua: &Lua, len: usize) -> Result<()> {
        self.check(lua)?;
        if len > self.0.memory.saturating_sub(lua.used_memory()) / 2 {
            self.excuse(lua, true);
        }
        Ok(())
    }

    pub fn memory(&self) -> usize {
        self.0.memory
    }

    pub(super) fn metatables(&self) -> &Table {
        &self.0.metatables
    }

    /// Fails if the call in progress has to stop.
    pub(super) fn check(&self, lua: &Lua) -> Result<()> {
        // A worker serves its clients while it loads a script, and that time is not the script's.
        sys::breathe();
        if let (away, Meter::Running(deadline)) = (sys::take_time_away(), self.0.meter.get()) {
            self.0.meter.set(Meter::Running(deadline + away));
        }
        let time = self.0.time.get();
        match self.0.meter.get() {
            Meter::Idle => return Ok(()),
            Meter::Armed => self.begin(self.charged(lua)),
            Meter::Running(deadline) if self.charged(lua) > deadline => {
                return Err(self.stop(lua, &format!("time budget of {time:?} exceeded")));
            }
            Meter::Running(_) if lua.used_memory() > self.0.memory / 4 => {
                self.0.hungry_place.set(script_place(lua).or(self.0.hungry_place.take()));
            }
            Meter::Running(_) => {}
            Meter::Stopped => {
                self.disarm_closers();
                return Err(self.stopped());
            }
        }
        self.tidy(lua);
        Ok(())
    }

    /// Fails if `caught`, an error that `pcall` returned, is one a script may not handle.
    pub(super) fn check_caught(&self, lua: &Lua, caught: &Value) -> Result<()> {
        self.check(lua)?;
        match caught {
            Value::String(text) if *text == "not enough memory" => Err(self.stop_for_memory(lua)),
            Value::Error(error) if is_memory(error) => Err(self.stop_for_memory(lua)),
            _ => Ok(()),
        }
    }

    pub(super) fn stop_for_memory(&self, lua: &Lua) -> Error {
        self.collect();
        self.stop(lua, &self.memory_cause())
    }

    fn stop(&self, lua: &Lua, cause: &str) -> Error {
        self.blame(script_place(lua), cause);
        self.0.has_stopped.set(true);
        if !matches!(self.0.meter.get(), Meter::Idle) {
            self.0.meter.set(Meter::Stopped);
        }
        self.disarm_closers();
        self.stopped()
    }

    /// A coroutine killed from the hook runs its `__close` handlers with hooks off. `setmetatable`
    /// refuses them, but one can be put into a metatable afterwards.
    fn disarm_closers(&self) {
        // Clearing a field allocates nothing, so this has no way to fail.
        let _ = self
            .0
            .metatables
            .for_each(|table: Table, _: bool| table.raw_set("__close", Value::Nil));
    }

    #[inline]
    fn settle<T>(&self, meter: Meter, result: Result<T>) -> Result<T> {
        match meter {
            Meter::Stopped => Err(self.stopped()),
            _ => result.map_err(|error| self.explain(meter, error)),
        }
    }

    #[cold]
    fn explain(&self, meter: Meter, error: Error) -> Error {
        if is_memory(&error) {
            self.collect();
            let seen = self.0.hungry_place.take().filter(|_| matches!(meter, Meter::Running(_)));
            self.blame(place_of(&error).or(seen), &self.memory_cause());
        } else if lost_its_place(&error) {
            self.blame(None, &describe(&error));
        } else {
            return error;
        }
        self.stopped()
    }

    /// A full heap leaves no room even to report the error.
    fn collect(&self) {
        if let Some(lua) = self.0.lua.try_upgrade() {
            self.excuse(&lua, true);
        }
    }

    fn memory_cause(&self) -> String {
        format!("memory limit of {} bytes exceeded", self.0.memory)
    }

    fn blame(&self, place: Option<String>, cause: &str) {
        let place = place.unwrap_or_else(|| self.0.file.borrow().clone());
        self.0.verdict.replace(format!("{place}: {cause}"));
    }

    #[cold]
    fn stopped(&self) -> Error {
        Error::external(Located(self.0.verdict.borrow().clone()))
    }
}

fn is_memory(error: &Error) -> bool {
    match error {
        Error::MemoryError(_) => true,
        Error::CallbackError { cause, .. }
        | Error::WithContext { cause, .. }
        | Error::BadArgument { cause, .. } => is_memory(cause),
        _ => false,
    }
}

/// "file:line" of the innermost script frame. Only scripts have chunk names that start with `@`.
fn script_place(lua: &Lua) -> Option<String> {
    let place = |frame: &mlua::debug::Debug| {
        let source = frame.source().source?;
        Some(format!("{}:{}", source.strip_prefix('@')?, frame.current_line()?))
    };
    (0..).map_while(|level| lua.inspect_stack(level, place)).flatten().next()
}
