//! What scripts can and cannot do. Endless scripts get a tiny budget, all others an ample one.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use super::*;

const TINY: Duration = Duration::from_millis(2);
const AMPLE: Duration = Duration::from_secs(600);

fn sandbox(time: Duration) -> Sandbox {
    let modules = |name: &str| {
        let source = match name {
            "counter" => "loads = (loads or 0) + 1 return {}",
            "lists" => "shared = 1\nreturn { shared, sharde }",
            "cycle" => "\nrequire 'cycle'",
            "broken" => "\n\nx = = 1",
            _ => return Err(format!("no module {name}")),
        };
        Ok((format!("{name}.lua"), source.into()))
    };
    let sandbox = Sandbox::new(Limits { memory: 16 << 20, time }, modules).unwrap();
    let (lua, globals) = (&sandbox.lua, sandbox.lua.globals());
    let pause = lua.create_async_function(|_, mut polls: u32| {
        poll_fn(move |_| {
            let Some(left) = polls.checked_sub(1) else { return Poll::Ready(Ok(())) };
            polls = left;
            Poll::Pending
        })
    });
    globals.set("pause", pause.unwrap()).unwrap();
    let fail = lua.create_function(|_, ()| Err::<(), _>(Error::runtime("host:1: down")));
    globals.set("fail", fail.unwrap()).unwrap();
    // To the script, being asleep is the same as being throttled.
    let sleep = lua.create_function(|_, millis: u64| {
        std::thread::sleep(Duration::from_millis(millis));
        Ok(())
    });
    globals.set("sleep", sleep.unwrap()).unwrap();
    sandbox
}

fn function(sandbox: &Sandbox, body: &str) -> Function {
    let source = format!("return function() {body} end");
    sandbox.load("t.lua", source.as_bytes()).unwrap().as_function().unwrap().clone()
}

fn finish<T>(future: impl Future<Output = T>) -> T {
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return value;
        }
    }
}

fn passes(source: &str) {
    sandbox(AMPLE).load("t.lua", source.as_bytes()).map_err(|error| describe(&error)).unwrap();
}

fn failure(source: &str) -> String {
    describe(&sandbox(AMPLE).load("t.lua", source.as_bytes()).unwrap_err())
}

/// Called either way, `body` must fail with `cause` and leave the state serving.
fn stops(time: Duration, body: &str, cause: &str) {
    let sandbox = sandbox(time);
    let (budget, call) = (sandbox.budget(), function(&sandbox, body));
    let trivial = function(&sandbox, "return 7");
    for result in
        [budget.run(|| call.call::<()>(())), finish(budget.run_async(call.call_async(())))]
    {
        let message = describe(&result.expect_err(body));
        assert!(message.starts_with("t.lua:") && message.contains(cause), "{body}: {message}");
        assert_eq!(budget.run(|| trivial.call::<i32>(())).unwrap(), 7);
    }
}

#[test]
fn only_the_safe_library_is_there() {
    passes(
        "for name in ('io os debug coroutine package load dofile loadfile collectgarbage print warn')
           :gmatch('%S+') do assert(_G[name] == nil, name) end
         assert(not string.dump and not ('').dump and not getmetatable('') and utf8.len('é') == 1)",
    );
    assert!(failure("\x1bLua").contains("binary chunk"));
    assert_eq!(failure("setmetatable({}, {__gc = true})"), "t.lua:1: __gc is not allowed");
    assert_eq!(failure("setmetatable({}, {__close = true})"), "t.lua:1: __close is not allowed");
}

#[test]
fn the_time_budget_cannot_be_swallowed() {
    for body in [
        "while true do end",
        "while true do pcall(function() while true do end end) end",
        "local function spin() while true do end end xpcall(spin, spin)",
        "local mt = {} local t = setmetatable({}, mt)
         mt.__close = function() while true do end end local c <close> = t while true do end",
    ] {
        stops(TINY, body, "time budget of 2ms exceeded");
    }
}

#[test]
fn the_memory_limit_cannot_be_swallowed() {
    for body in [
        "local s = 'x' while true do s = s .. s end",
        "local t = {} for i = 1, 1e9 do t[i] = {} end",
        "pcall(function() local s = 'x' while true do s = s .. s end end)",
        "xpcall(string.rep, tostring, 'x', 1 << 40)",
    ] {
        stops(AMPLE, body, "memory limit");
    }
    assert!(
        failure("local t = {}\nfor i = 1, 1e9 do t[i] = {} end").starts_with("t.lua:2: memory")
    );
}

#[test]
fn library_calls_cannot_hang() {
    let setup = "local s, p = ('a'):rep(200), ('a*'):rep(20) .. 'b'
        local huge = setmetatable({}, {__len = function() return (1 << 31) - 2 end, __index = rawlen,
          __newindex = rawequal})";
    for body in [
        "s:find(p)",
        "string.find(s, p)",
        "s:match(p)",
        "string.match(s, p)",
        "s:gsub(p, '')",
        "for _ in s:gmatch(p) do end",
        "s:match(('a?'):rep(60) .. 'b')",
        "s = ('('):rep(1e6) s:find('%b()')",
        "s = s:rep(1e4) while true do s:upper() end",
        "table.move({}, 1, 1 << 60, 2)",
        "table.insert(huge, 1, 1)",
        "table.remove(huge, 1)",
        "table.concat(huge)",
        "table.sort(huge)",
        "table.sort(huge, math.ult)",
    ] {
        stops(TINY, &format!("{setup} {body}"), "time budget");
    }
    stops(AMPLE, "table.unpack({}, 1, 1 << 40)", "too many results");
    stops(AMPLE, "('a'):rep(1e5):gsub('', ('%0'):rep(1e5))", "too much replacement");
    passes(
        "assert((''):rep(1 << 60) == '' and not ('a'):rep(2e6):find(('a'):rep(1e6) .. 'b', 1, true))",
    );
}

/// A hook that only counted instructions would let dozens of these run.
#[test]
fn the_clock_is_read_after_each_slow_instruction() {
    for slow in ["local _ = big < big", "local _ = ('%q'):format(big)"] {
        let sandbox = sandbox(TINY);
        sandbox.load("t.lua", b"big = ('\\0'):rep(2e6)").unwrap();
        let call =
            function(&sandbox, &format!("runs = 0 while true do {slow} runs = runs + 1 end"));
        let (budget, thread) = (sandbox.budget(), sandbox.lua.create_thread(call.clone()).unwrap());
        let resume = || finish(budget.run_async(async { budget.resume::<()>(&thread, ()) }));
        for run in [&resume as &dyn Fn() -> _, &|| budget.run(|| call.call(()))] {
            assert!(describe(&run().unwrap_err()).contains("time budget"));
            let runs: u32 = sandbox.environment.get("runs").unwrap();
            assert!(runs <= 4 && budget.rings() > 0, "{slow}: {runs}");
        }
    }
}

#[test]
fn work_in_pieces_gives_what_the_library_does() {
    let (ours, theirs) = (sandbox(AMPLE), Lua::new());
    for source in [
        "('%q'):format(('\\0' .. '1\\r\\n\"\\1\\1'):rep(2e4))",
        "('%% %5s %q %d %q'):format('a', ('\\1' .. '23'):rep(8193), 7, 1.5)",
        "('ab'):rep(65537, '-') .. ('c'):rep(9 * 8192) .. (''):rep(1e5, 'x')",
        "table.concat({ ('abc'):rep(1e4):byte(1, -1) }, ',', 2, 16386)",
    ] {
        let source = format!("return {source}");
        let made = ours.load("t.lua", source.as_bytes()).unwrap();
        let expected: mlua::LuaString = theirs.load(&source).eval().unwrap();
        assert!(*made.as_string().unwrap().as_bytes() == *expected.as_bytes(), "{source}");
    }
}

#[test]
fn guarded_functions_work_as_usual() {
    passes(
        "local big = ('word '):rep(2e5) .. 'id=42'
         assert(big:match('id=(%d+)$') == '42' and select(2, big:gsub('%s+', '_')) == 2e5)
         assert(big:find('id=', -9, true) == 1000001 and select(2, big:find('=4')) == 1000004)
         assert(big:gmatch('%a+')() == 'word' and string.find(123, 2) == 2)
         function string.twice(s) return s:rep(2, '-') end
         assert(('a'):twice() == 'a-a')
         local t = {3, 1}
         table.insert(t, 2) table.insert(t, 1, 4) table.sort(t)
         assert(table.remove(t, 1) == 1 and table.remove(t) == 4 and table.concat(t, ',') == '2,3')
         assert(table.remove({}) == nil and select('#', table.unpack(t)) == 2)
         for i = 1, 3000 do t[i] = i end
         table.insert(t, 1, 0)
         assert(t[3001] == 3000 and table.remove(t, 1) == 0 and t[1] == 1 and #t == 3000)
         assert(select(2, xpcall(error, string.upper, 'no')) == 'NO' and not pcall(fail))",
    );
}

#[test]
fn the_rehearsal_agrees_with_lua() {
    let lua = Lua::new();
    let count = "local s, p = ... return select(2, s:gsub(p, ''))";
    let count = lua.load(count).into_function().unwrap();
    let pieces: Vec<_> =
        "a b . %a %S [a-b] [^a] []a] * + - ? ( ) () %1 %b() %f[a] ^ $ % [ ]".split(' ').collect();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..20_000 {
        let text: String =
            (0..random.usize(..7)).map(|_| pieces[random.usize(..pieces.len())]).collect();
        let subject: String =
            (0..random.usize(..9)).map(|_| char::from(b"aab( )]"[random.usize(..7)])).collect();
        let search = pattern::Search { start: 0, most: usize::MAX, anchors: true };
        let ours =
            pattern::rehearse(subject.as_bytes(), text.as_bytes(), search, &|| Ok(())).unwrap();
        if let Ok(theirs) = count.call::<usize>((subject.as_str(), text.as_str())) {
            assert_eq!(ours, theirs, "{text:?} on {subject:?}");
        }
    }
}

#[test]
fn a_loop_of_awaits_is_stopped() {
    let sandbox = sandbox(TINY);
    for polls in [0, 1] {
        let call = function(&sandbox, &format!("while true do pcall(pause, {polls}) end"));
        let error = finish(sandbox.budget().run_async(call.call_async::<()>(()))).unwrap_err();
        assert_eq!(describe(&error), "t.lua:1: time budget of 2ms exceeded");
    }
}

#[test]
fn a_stopped_call_does_not_fail_its_caller_or_neighbour() {
    let sandbox = sandbox(AMPLE);
    let (budget, greedy) =
        (sandbox.budget(), function(&sandbox, "pcall(string.rep, 'x', 1 << 40)"));
    let waiting = function(&sandbox, "pause(1) for _ = 1, 1e4 do end");
    let stopped = Cell::new(false);
    let mut neighbour = pin!(budget.run_async(waiting.call_async::<()>(())));
    assert!(neighbour.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_pending());
    let caller = async {
        stopped.set(budget.run(|| greedy.call::<()>(())).is_err());
        waiting.call_async::<()>(()).await
    };
    finish(budget.run_async(caller)).unwrap();
    finish(neighbour).unwrap();
    assert!(stopped.get());
}

#[test]
fn a_budget_does_not_keep_the_state_alive() {
    let sandbox = sandbox(AMPLE);
    let (_budget, state) = (sandbox.budget(), sandbox.lua.weak());
    drop(sandbox);
    assert!(state.try_upgrade().is_none());
}

#[test]
fn require_caches_and_refuses_cycles() {
    passes("assert(require 'counter' == require 'counter' and loads == 1)");
    assert_eq!(
        failure("require 'cycle'"),
        "cycle.lua:2: require cycle: t.lua -> cycle.lua -> cycle.lua"
    );
    assert_eq!(failure("require 'absent'"), "t.lua:1: no module absent");
    assert!(failure("require 'broken'").starts_with("broken.lua:3: "));
    stops(AMPLE, "require 'counter'", "only while the script loads");
}

#[test]
fn loading_is_deterministic() {
    passes(
        "local seen = ''
         for key in pairs { b = 1, a = 1, c = 1, [10] = 1, [2] = 1 } do seen = seen .. key end
         assert(seen == '210abc')",
    );
    let draws = || {
        let sandbox = sandbox(AMPLE);
        let during = sandbox.load("t.lua", b"return math.random(0)").unwrap().as_i64();
        (during, function(&sandbox, "return math.random(0)").call::<i64>(()).unwrap())
    };
    let (first, second) = (draws(), draws());
    assert!(first.0 == second.0 && first.1 != second.1);
}

#[test]
fn errors_are_one_line_with_a_place() {
    assert_eq!(failure("\u{feff}local a\r\nerror('a\\nb')\r\n"), "t.lua:2: a b");
    assert_eq!(failure("\nfail()"), "t.lua:2: host:1: down");
    assert_eq!(failure("\nerror('bare', 0)"), "t.lua:2: bare");
    assert_eq!(failure("\nstring.find('a', '[a')"), "t.lua:2: malformed pattern (missing ']')");
    assert!(failure("\nx = = 1").starts_with("t.lua:2: unexpected symbol"));
    assert!(failure("error(('é'):rep(1e4))").len() < 1000);
    stops(AMPLE, "return ('a'):match('[a')", "t.lua: malformed pattern");
    stops(AMPLE, "local function f() return 1 + f() end f()", "exceeded");
}

/// Called either way, `body` must succeed `times` times.
fn serves(sandbox: &Sandbox, body: &str, times: usize) {
    let (budget, call) = (sandbox.budget(), function(sandbox, body));
    let require =
        |result: Result<()>| result.unwrap_or_else(|it| panic!("{body}: {}", describe(&it)));
    (0..times).for_each(|_| require(budget.run(|| call.call(()))));
    (0..times).for_each(|_| require(finish(budget.run_async(call.call_async(())))));
}

#[test]
fn time_off_the_processor_does_not_count() {
    let sandbox = sandbox(Duration::from_millis(25));
    let naps = "for _ = 1, 3 do for _ = 1, 600 do end sleep(30) end for _ = 1, 600 do end";
    serves(&sandbox, naps, 1);
    let call = function(&sandbox, &format!("for _ = 1, 2 do {naps} pause(1) end"));
    finish(sandbox.budget().run_async(call.call_async::<()>(()))).unwrap();
}

#[test]
fn calls_inside_one_call_share_its_time() {
    let sandbox = sandbox(Duration::from_millis(25));
    let (budget, brief) = (sandbox.budget(), function(&sandbox, "for _ = 1, 600 do end"));
    let caller = async {
        for _ in 0..1_000_000 {
            budget.run_async(brief.call_async::<()>(())).await?;
        }
        Ok(())
    };
    assert!(describe(&finish(budget.run_async(caller)).unwrap_err()).contains("time budget"));
}

/// With 10 of its 16 MiB live, in so many tables that one collection outlasts `time`.
fn crowded(time: Duration) -> Sandbox {
    let sandbox = sandbox(time);
    let fill = "big = ('x'):rep(3e5) live = {} for i = 1, 130000 do live[i] = {} end
        live.more = ('y'):rep(1e6)";
    sandbox.load("fill.lua", fill.as_bytes()).unwrap();
    sandbox.lua.gc_collect().unwrap();
    assert!((10 << 20..11 << 20).contains(&sandbox.lua.used_memory()));
    sandbox
}

#[test]
fn garbage_fails_no_call() {
    let sandbox = crowded(AMPLE);
    for build in [
        "big:upper()",
        "big:rep(1)",
        "string.format('%s', big)",
        "table.concat { big }",
        "string.pack('c300000', '')",
        "big:gsub('^y', '')",
        "('a'):gsub('a', { a = big })",
        "('a'):gsub('a', function() calls = calls + 1 return big end)",
    ] {
        // Some of these leave the heap too full for one more buffer, with no hook in between.
        for copies in 1..25 {
            let litter = "kept = big .. 1 ".repeat(copies);
            let body = format!("calls = 0 {litter} assert(#{build} == 3e5 and calls <= 1)");
            serves(&sandbox, &body, 1);
        }
    }
    serves(&sandbox, "live = nil assert(#table.concat({ big:rep(12) }) == 36e5)", 1);
}

#[test]
fn collecting_garbage_does_not_count() {
    let sandbox = crowded(Duration::from_millis(5));
    serves(&sandbox, "for i = 1, 50 do local t = { i, 'k' .. i } end", 3000);
    serves(&sandbox, "local s = big .. 1", 100);
    serves(&sandbox, "local s = big:rep(1)", 100);
}

#[test]
fn endless_garbage_in_a_full_heap_is_stopped() {
    let sandbox = crowded(Duration::from_millis(25));
    for body in ["while true do local t = {} end", "while true do local s = big .. 1 end"] {
        let call = function(&sandbox, body);
        let error = sandbox.budget().run(|| call.call::<()>(())).unwrap_err();
        assert_eq!(describe(&error), "t.lua:1: time budget of 25ms exceeded");
    }
}

fn warnings(source: &str) -> Vec<String> {
    let sandbox = sandbox(AMPLE);
    sandbox.load("t.lua", source.as_bytes()).map_err(|error| describe(&error)).unwrap();
    sandbox.warnings()
}

#[test]
fn a_misspelt_global_is_named_with_its_line() {
    let unset = "`guter` is never set, so it is nil; did you mean `gutter`?";
    let constants = String::from_iter((0..300).map(|n| format!("'k{n}', {n}.5,")));
    let blank = "\n".repeat(300);
    for (source, line, expected) in [
        ("return { 1, guter }, guter", 1, unset),
        ("return {\n1,\nguter\n-- guter\n}", 3, unset),
        ("return function() return function()\nif guter then end end end", 2, unset),
        (&format!("local t = {{ {constants} }}{blank}ok = 1 return {{ ok, guter }}"), 301, unset),
        ("guter = 1 return gutter", 1, "`guter` is set but never read; did you mean `gutter`?"),
        ("local t = { late }\nlate = 1", 1, "`late` is nil here, as it is set only further down"),
        (
            "do local a end\nreturn a",
            2,
            "`a` is nil here, outside the scope of the local of that name",
        ),
        ("return zoen", 1, "`zoen` is never set, so it is nil; did you mean `zone`?"),
        ("return coroutine", 1, "`coroutine` is never set, so it is nil"),
    ] {
        assert_eq!(
            warnings(&format!("local gutter {source}")),
            [format!("t.lua:{line}: {expected}")]
        );
    }
    let in_module = "lists.lua:2: `sharde` is never set, so it is nil; did you mean `shared`?";
    assert_eq!(warnings("require 'lists' return shared"), [in_module]);
}

#[test]
fn sound_globals_get_no_warning_and_many_mistakes_get_few() {
    for source in [
        "return { zone, _G, string, pause }",
        "require 'counter' return loads",
        "total = (total or 0) + 1 if cache == nil then cache = {} end",
        "function a() return b() end function b() last = 1 end return function() return last end",
        "_G.made = 1 return made",
        "local _ENV = { x = 1 } return function() return x end",
        "local t = {} return function() t.x = t.y end",
        "function unused() end",
    ] {
        assert_eq!(warnings(source), [""; 0], "{source}");
    }
    let many = warnings(&format!(
        "return {{ {} }}",
        String::from_iter((0..5000).map(|n| format!("v{n},")))
    ));
    assert_eq!((many.len(), &*many[20]), (21, "t.lua: there are more warnings; fix these first"));
}

#[test]
fn a_wrong_argument_names_the_function() {
    let message = failure("\nlocal s = string.format('%d', 'x')");
    assert_eq!(message, "t.lua:2: bad argument #2 to 'format' (number expected, got string)");
}
