//! Stops a call that runs too long or runs out of memory.
//!
//! The meter belongs to the innermost call in progress, which saves its caller's and puts it back.
//! Once a meter is `Stopped` it stays so: every later check fails, and so does the call, whatever
//! the script did with the error. Calls inside one another share a stopwatch, which counts CPU
//! time. Collecting garbage is excused, since any earlier call may have made it.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::rc::Rc;
use std::task::Poll;
use std::time::Duration;

use mlua::{Error, HookTriggers, Lua, Result, Table, Value, VmState, WeakLua};

use super::Limits;
use super::collector::Collector;
use super::describe::{Located, describe, lost_its_place, place_of};
use super::stopwatch::{GRAIN, Stopwatch};

/// Instructions between looks at the clock. Any one of them may copy a large string.
const HOOK_INTERVAL: u32 = 256;
/// Once this much collecting is excused, the rest counts. Near the memory limit, an endless loop
/// would otherwise collect for minutes.
const MOST_EXCUSED: Duration = Duration::from_secs(1);
/// A collection that Lua forces cannot be timed apart from the script around it, so both are
/// excused, but only this often.
const MOST_FORCED: u32 = 4;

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
    forced: u32,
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
    pub(super) fn install(lua: &Lua, limits: Limits) -> Result<Budget> {
        let metatables = lua.create_table()?;
        metatables.set_metatable(Some(lua.create_table_from([("__mode", "k")])?))?;
        let budget = Budget(Rc::new(Shared {
            lua: lua.weak(),
            memory: limits.memory,
            time: Cell::new(limits.time),
            meter: Cell::new(Meter::Idle),
            stopwatch: Stopwatch::default(),
            account: Cell::default(),
            collector: Collector::install(lua, limits.memory)?,
            verdict: RefCell::default(),
            hungry_place: Cell::default(),
            file: RefCell::default(),
            metatables,
        }));
        let hooked = budget.clone();
        let triggers = HookTriggers::new().every_nth_instruction(HOOK_INTERVAL);
        lua.set_global_hook(triggers, move |lua, _| hooked.check(lua).map(|()| VmState::Continue))?;
        Ok(budget)
    }

    /// Runs one synchronous call under a fresh time limit.
    #[inline]
    pub fn run<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let outer = self.enter();
        let result = call();
        self.settle(self.0.meter.replace(outer), result)
    }

    /// Runs a `call_async` future under one time limit, counting only the time inside its polls.
    pub async fn run_async<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let mut guard = MeteredDrop { budget: self, call: pin!(Some(call)) };
        let mut spent = Duration::ZERO;
        poll_fn(|context| {
            let call = guard.call.as_mut().as_pin_mut().expect("emptied only on drop");
            let Some(lua) = self.0.lua.try_upgrade() else { return call.poll(context) };
            let outer = self.enter();
            if spent >= GRAIN && matches!(outer, Meter::Idle) {
                self.0.stopwatch.start_exactly();
            }
            // Each coroutine counts its own instructions, so a short one never meets the hook.
            self.tidy(&lua);
            let began = self.charged(&lua);
            let mut deadline = (began + self.0.time.get()).saturating_sub(spent);
            // A call that another is waiting on runs on that one's time too.
            if let Meter::Running(outer) = outer {
                deadline = deadline.min(outer);
            }
            self.0.meter.set(Meter::Running(deadline));
            let poll = call.poll(context);
            match (poll, self.0.meter.replace(outer)) {
                (Poll::Ready(result), meter) => Poll::Ready(self.settle(meter, result)),
                (Poll::Pending, Meter::Stopped) => Poll::Ready(Err(self.stopped())),
                (Poll::Pending, _) => {
                    // The hook's count carries over polls, so it will fire and name the line.
                    spent += self.charged(&lua).saturating_sub(began);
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
        let result = self.run(call);
        self.0.time.set(usual);
        result
    }

    /// Arms the meter, and returns that of the enclosing call.
    #[inline]
    fn enter(&self) -> Meter {
        let outer = self.0.meter.replace(Meter::Armed);
        if matches!(outer, Meter::Idle) {
            self.0.stopwatch.reset();
            self.0.account.take();
        }
        outer
    }

    /// The time so far, less what is excused.
    fn charged(&self, lua: &Lua) -> Duration {
        let (mut account, reading) = (self.0.account.get(), self.0.stopwatch.read());
        let stretch = reading.saturating_sub(account.reading);
        if stretch > GRAIN
            && account.forced < MOST_FORCED
            && account.excused < MOST_EXCUSED
            && self.0.collector.was_forced(lua)
        {
            account.forced += 1;
            account.excused += stretch;
        }
        self.0.account.set(Account { reading, ..account });
        reading.saturating_sub(account.excused)
    }

    fn excuse(&self, lua: &Lua, collect: fn(&Collector, &Lua)) {
        self.charged(lua);
        collect(&self.0.collector, lua);
        let (mut account, reading) = (self.0.account.get(), self.0.stopwatch.read());
        if account.excused < MOST_EXCUSED {
            account.excused += reading.saturating_sub(account.reading);
        }
        self.0.account.set(Account { reading, ..account });
    }

    fn tidy(&self, lua: &Lua) {
        if self.0.collector.is_due(lua) {
            self.excuse(lua, Collector::step);
        }
    }

    /// As `check`, and clears away any garbage in the way of building a string of `len` bytes.
    /// Lua builds one in a buffer, which fails without collecting, and then copies it.
    pub(super) fn make_room(&self, lua: &Lua, len: usize) -> Result<()> {
        self.check(lua)?;
        if len > self.0.memory.saturating_sub(lua.used_memory()) / 2 {
            self.excuse(lua, Collector::collect_all);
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
        let time = self.0.time.get();
        match self.0.meter.get() {
            Meter::Idle => return Ok(()),
            Meter::Armed => {
                self.0.hungry_place.take();
                self.0.meter.set(Meter::Running(self.charged(lua) + time));
            }
            Meter::Running(deadline) if self.charged(lua) > deadline => {
                return Err(self.stop(lua, &format!("time budget of {time:?} exceeded")));
            }
            Meter::Running(_) if lua.used_memory() > self.0.memory / 4 => {
                self.0.hungry_place.set(script_place(lua));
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
            self.excuse(&lua, Collector::collect_all);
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

/// Dropping a suspended call unwinds its coroutine, which can run script code.
struct MeteredDrop<'a, F> {
    budget: &'a Budget,
    call: Pin<&'a mut Option<F>>,
}

impl<F> Drop for MeteredDrop<'_, F> {
    fn drop(&mut self) {
        let outer = self.budget.enter();
        self.call.set(None);
        self.budget.0.meter.set(outer);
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
