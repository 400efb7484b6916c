//! The `process_*` series that every Prometheus client reports.

use procfs::ProcResult;
use procfs::process::Process;
use rustix::process::{Resource, getrlimit};

use super::exposition::Exposition;
use crate::clock::Clock;

pub fn report(out: &mut Exposition, clock: &Clock) {
    // A sandbox may hide /proc, which should cost only these series.
    let _ = report_procfs(out);
    out.gauge(
        "process_start_time_seconds",
        &[],
        clock.started().as_secs(),
        "When the process started, in Unix time.",
    );
    if let Some(most) = getrlimit(Resource::Nofile).current {
        out.gauge("process_max_fds", &[], most, "The limit on open file descriptors.");
    }
}

fn report_procfs(out: &mut Exposition) -> ProcResult<()> {
    let process = Process::myself()?;
    let stat = process.stat()?;
    let cpu = (stat.utime + stat.stime) as f64 / procfs::ticks_per_second() as f64;
    out.seconds_counter("process_cpu_seconds_total", cpu, "User and system CPU time.");
    out.gauge(
        "process_resident_memory_bytes",
        &[],
        stat.rss * procfs::page_size(),
        "Resident memory.",
    );
    out.gauge("process_virtual_memory_bytes", &[], stat.vsize, "Virtual memory.");
    out.gauge("process_threads", &[], stat.num_threads as u64, "Threads of every kind.");
    out.gauge("process_open_fds", &[], process.fd_count()? as u64, "Open file descriptors.");
    Ok(())
}
