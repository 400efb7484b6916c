//! The status page's files, which are part of the binary.

const SCRIPT: &str = "text/javascript; charset=utf-8";

/// Path, content type and text of each.
pub const FILES: &[(&str, &str, &str)] = &[
    ("/", "text/html; charset=utf-8", include_str!("index.html")),
    ("/page.css", "text/css; charset=utf-8", include_str!("page.css")),
    ("/icon.svg", "image/svg+xml", include_str!("icon.svg")),
    ("/page.js", SCRIPT, include_str!("page.js")),
    ("/ask.js", SCRIPT, include_str!("ask.js")),
    ("/curve.js", SCRIPT, include_str!("curve.js")),
    ("/dom.js", SCRIPT, include_str!("dom.js")),
    ("/explain.js", SCRIPT, include_str!("explain.js")),
    ("/format.js", SCRIPT, include_str!("format.js")),
    ("/hot.js", SCRIPT, include_str!("hot.js")),
    ("/plot.js", SCRIPT, include_str!("plot.js")),
    ("/pools.js", SCRIPT, include_str!("pools.js")),
    ("/problems.js", SCRIPT, include_str!("problems.js")),
    ("/restart.js", SCRIPT, include_str!("restart.js")),
    ("/routes.js", SCRIPT, include_str!("routes.js")),
    ("/status.js", SCRIPT, include_str!("status.js")),
];
