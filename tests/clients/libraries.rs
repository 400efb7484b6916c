//! Each client library, against the embedded store and against a sharded pool of memcached.

use crate::program::{listener, run, with_store};
use crate::support::{Memcached, Proxy, addresses};

const SPY: &str = "java -XX:TieredStopAtLevel=1 -cp /usr/share/java/spymemcached.jar Spy.java";

fn on_both_pools(settings: &str, test: impl Fn(&Proxy)) {
    let start =
        |toml: String| Proxy::with_files(&[("shuntly.toml", &toml), ("users", "ann:se cret\n")]);
    eprintln!("on the embedded store");
    test(&start(with_store(&listener(settings))));

    eprintln!("on a sharded pool");
    let servers = [(); 3].map(|()| Memcached::start());
    let pool = format!("[pools.main]\nservers = {}\ntimeout = \"30s\"", addresses(&servers));
    test(&start(format!("threads = 2\n{}{pool}", listener(settings))));
    assert!(servers.iter().any(|server| server.client().stat("cmd_set") > 0));
}

fn works(program: &str) {
    on_both_pools("", |proxy| run(program, &[&proxy.port.to_string()]).done());
}

fn logs_in(program: &str) {
    on_both_pools("users = \"users\"", |proxy| {
        run(program, &[&proxy.port.to_string(), "ann", "se cret"]).done()
    });
}

macro_rules! tests {
    ($($name:ident: $body:expr;)*) => {$(
        #[test]
        fn $name() {
            $body
        }
    )*};
}

tests! {
    php_memcached_text: works("php memcached.php text");
    php_memcached_binary: works("php memcached.php binary");
    php_memcached_sasl: logs_in("php memcached.php binary");
    php_memcached_sessions: works("php session.php memcached");
    php_memcache: works("php memcache.php");
    php_memcache_sessions: works("php session.php memcache");
    pymemcache: works("python3 clients.py pymemcache");
    pymemcache_text_authentication: logs_in("python3 clients.py pymemcache");
    pylibmc_text: works("python3 clients.py pylibmc_text");
    pylibmc_binary: works("python3 clients.py pylibmc_binary");
    pylibmc_sasl: logs_in("python3 clients.py pylibmc_binary");
    python_binary_memcached: works("python3 clients.py python_binary_memcached");
    python_binary_memcached_sasl: logs_in("python3 clients.py python_binary_memcached");
    meta_memcache: works("python3 clients.py meta_memcache");
    django_pymemcache: works("python3 clients.py django_pymemcache");
    django_pylibmc: works("python3 clients.py django_pylibmc");
    dalli: works("ruby dalli.rb");
    dalli_sasl: logs_in("ruby dalli.rb");
    node_memcached: works("node memcached.mjs");
    spymemcached_text: works(&format!("{SPY} TEXT"));
    spymemcached_binary: works(&format!("{SPY} BINARY"));
    spymemcached_sasl: logs_in(&format!("{SPY} BINARY"));
}

/// It speaks the meta protocol, where Debian's Dalli 3 speaks binary.
#[test]
#[ignore = "needs Ruby 3.3 and `gem install dalli`"]
fn dalli_5() {
    let version = run("ruby -r dalli -e", &["print Dalli::VERSION"]).printed();
    assert!(version.starts_with("5."), "this is Dalli {version}");
    works("ruby dalli.rb");
}

#[test]
fn memccapable() {
    // These expect an error for a delete with extra words, which memcached 1.6.45 accepts too.
    const EXCUSED: [&str; 2] = ["ascii delete", "ascii delete noreply"];
    on_both_pools("", |proxy| {
        let outcome = run("memccapable -h 127.0.0.1 -t 30 -p", &[&proxy.port.to_string()]);
        let passes = outcome.out.split_terminator("[pass]").filter_map(|part| part.lines().last());
        let passes =
            Vec::from_iter(passes.map(str::trim).filter(|name| name.starts_with(['a', 'b'])));
        let required = passes.iter().filter(|name| !EXCUSED.contains(name)).count();
        eprintln!("{} of 54 pass", passes.len());
        assert_eq!(required, 52, "{}{}", outcome.out, outcome.err);
    });
}
