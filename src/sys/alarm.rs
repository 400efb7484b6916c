//! Interrupts running Lua code at each tick of the kernel's scheduler.
//!
//! A hook that counts instructions slows every call, and cannot tell that one instruction is slow.
//! So Lua runs without one, and a signal sets it, as Lua's own interpreter does for Ctrl-C.
//! The timer counts CPU time, so it never wakes a thread that sleeps.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::io;
use std::mem::zeroed;
use std::ptr::null_mut;
use std::rc::Rc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicPtr, AtomicU32, compiler_fence};
use std::time::Duration;

use mlua::{Lua, Thread, ffi};
use rustix::time::{ClockId, clock_getres};

/// Ignored by default, and passed on by debuggers.
const SIGNAL: c_int = libc::SIGURG;
/// The kernel rounds this up to its tick.
const PERIOD: libc::timespec = libc::timespec { tv_sec: 0, tv_nsec: 1_000_000 };

/// The CPU time between two rings.
pub fn tick() -> Duration {
    let tick = Duration::try_from(clock_getres(ClockId::MonotonicCoarse)).unwrap_or_default();
    tick.clamp(Duration::from_millis(1), Duration::from_millis(10))
}

/// What a thread shares with its own signal handler.
#[derive(Default)]
pub struct Bell {
    /// Both are set before the timer starts. `main` is cleared when the state may go.
    hook: Cell<Option<ffi::lua_Hook>>,
    main: Cell<Option<*mut ffi::lua_State>>,
    watched: AtomicPtr<ffi::lua_State>,
    rings: AtomicU32,
}

/// Ends a [`Bell::watch`], also by a panic.
struct Watch<'a> {
    bell: &'a Bell,
    state: *mut ffi::lua_State,
    outer: *mut ffi::lua_State,
}

impl Bell {
    /// Has each ring during `run` call the hook in the coroutine, or else in the main state.
    #[inline]
    pub fn watch<T>(&self, coroutine: Option<&Thread>, run: impl FnOnce() -> T) -> T {
        let Some(main) = self.main.get() else { return run() };
        let state = coroutine.map_or(main, Thread::state);
        let _watch = Watch { bell: self, state, outer: self.watched.load(Relaxed) };
        self.rings.store(0, Relaxed);
        self.watched.store(state, Relaxed);
        compiler_fence(SeqCst);
        run()
    }

    /// How often it has rung during the latest watch.
    #[inline]
    pub fn rings(&self) -> u32 {
        self.rings.load(Relaxed)
    }

    /// Has the hook run after every so many instructions, until the next ring or the watch's end.
    pub fn hook_every(&self, instructions: u16) {
        let state = self.watched.load(Relaxed);
        if !state.is_null() {
            // SAFETY: a state is watched only while it is held. Lua allows this call in a signal
            // handler, and the signal goes to the one thread that uses the state.
            unsafe {
                ffi::lua_sethook(state, self.hook.get(), ffi::LUA_MASKCOUNT, instructions.into())
            };
        }
    }
}

impl Drop for Watch<'_> {
    #[inline]
    fn drop(&mut self) {
        let is_alive = self.bell.main.get().is_some();
        self.bell.watched.store(if is_alive { self.outer } else { null_mut() }, Relaxed);
        compiler_fence(SeqCst);
        // SAFETY: the alarm holds the main state, and the caller of `watch` the coroutine.
        unsafe {
            if is_alive && ffi::lua_gethookmask(self.state) != 0 {
                ffi::lua_sethook(self.state, None, 0, 0);
            }
        }
    }
}

/// Rings a bell until it is dropped. It cannot leave the thread that made it.
pub struct Alarm {
    timer: libc::timer_t,
    bell: Rc<Bell>,
    _lua: Lua,
}

impl Alarm {
    /// Rings call the global hook of `lua`, which must not be running.
    pub fn start(lua: &Lua, bell: Rc<Bell>) -> io::Result<Self> {
        let (state, mut timer) = (lua.current_thread().state(), null_mut());
        // SAFETY: all zeros is a valid value of these C structs, and each pointer is to a local or
        // to what `Self` keeps alive until the timer is deleted.
        unsafe {
            let (mut action, mut event): (libc::sigaction, libc::sigevent) = (zeroed(), zeroed());
            action.sa_sigaction = ring as *const () as usize;
            action.sa_flags = libc::SA_SIGINFO | libc::SA_RESTART;
            check(libc::sigaction(SIGNAL, &action, null_mut()))?;
            // A parent process may have left it blocked.
            let mut signals = zeroed();
            libc::sigaddset(&mut signals, SIGNAL);
            libc::pthread_sigmask(libc::SIG_UNBLOCK, &signals, null_mut());
            (event.sigev_notify, event.sigev_signo) = (libc::SIGEV_THREAD_ID, SIGNAL);
            // glibc has the function `gettid` only from 2.30, and a release runs on older ones.
            event.sigev_notify_thread_id = libc::syscall(libc::SYS_gettid) as c_int;
            event.sigev_value.sival_ptr = Rc::as_ptr(&bell).cast_mut().cast();
            check(libc::timer_create(libc::CLOCK_THREAD_CPUTIME_ID, &mut event, &mut timer))?;
            bell.hook.set(ffi::lua_gethook(state));
            bell.main.set(Some(state));
            let alarm = Self { timer, bell, _lua: lua.clone() };
            let times = libc::itimerspec { it_interval: PERIOD, it_value: PERIOD };
            check(libc::timer_settime(timer, 0, &times, null_mut()))?;
            Ok(alarm)
        }
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        // SAFETY: the timer is ours. A signal that it has raised is handled before this returns.
        unsafe { libc::timer_delete(self.timer) };
        self.bell.main.set(None);
        self.bell.watched.store(null_mut(), Relaxed);
    }
}

fn check(result: c_int) -> io::Result<()> {
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

extern "C" fn ring(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: the kernel passes a valid `info`, and a timer's carries the bell of a live `Alarm`.
    let bell = unsafe {
        if (*info).si_code != libc::SI_TIMER {
            return;
        }
        &*(*info).si_value().sival_ptr.cast::<Bell>()
    };
    if !bell.watched.load(Relaxed).is_null() {
        bell.rings.fetch_add(1, Relaxed);
        bell.hook_every(1);
    }
}
