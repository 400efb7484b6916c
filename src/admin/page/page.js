// Reads /status every second, draws it, and says how old it is.

import { ask } from "./ask.js";
import { find, make, pill, show } from "./dom.js";
import { follow } from "./explain.js";
import { bytes, count, latency, percent, plural, span } from "./format.js";
import { drawHotKeys } from "./hot.js";
import { card } from "./plot.js";
import { drawPools } from "./pools.js";
import { notice, problems, verdict } from "./problems.js";
import { offerRestart } from "./restart.js";
import { routes } from "./routes.js";
import { Rates } from "./status.js";

/** @import { Status } from "./status.js" */

const REFRESH_MS = 1000;
/** An answer that takes longer than this is overdue. Ages would not do: a hidden tab asks less often. */
const PATIENCE_MS = 1500;
const TICK_MS = 250;

/** @type {Record<string, import("./plot.js").Plot>} */
const PLOTS = {
  requests: {
    title: "Requests a second",
    format: count,
    series: [
      { field: "requests_per_second", label: "all", tone: "blue" },
      { field: "errors_per_second", label: "errors", tone: "bad" },
    ],
  },
  hits: {
    title: "Hit ratio",
    format: percent,
    top: 1,
    series: [{ field: "hit_ratio", label: "of reads", tone: "good" }],
  },
  latency: {
    title: "Latency",
    format: latency,
    series: [
      { field: "p50_seconds", label: "p50", tone: "blue" },
      { field: "p99_seconds", label: "p99", tone: "warn" },
    ],
  },
};

const rates = new Rates();
const pause = find("pause", HTMLButtonElement);
let isPaused = false;
/** What was drawn last, and when it came. */
let shown = { at: performance.now(), tone: "plain", text: "Loading" };
/** When the oldest request that has had no answer was made. */
let askedAt = Infinity;

async function refresh() {
  askedAt = isPaused ? Infinity : Math.min(askedAt, performance.now());
  const status = isPaused ? null : await read();
  setTimeout(refresh, REFRESH_MS);
  if (status && !isPaused) {
    rates.advance(status.uptime_seconds);
    shown = { at: performance.now(), ...draw(status) };
    askedAt = Infinity;
  }
  tick();
}

/** @returns {Promise<Status | null>} */
async function read() {
  const answer = await ask("status");
  try {
    return answer?.ok ? JSON.parse(answer.text) : null;
  } catch {
    // Something between here and shuntly has answered, such as a login page.
    return null;
  }
}

function tick() {
  const now = performance.now();
  const [age, isSilent] = [span((now - shown.at) / 1000), !isPaused && now - askedAt > PATIENCE_MS];
  const other = isPaused ? { tone: "plain", text: "Paused" } : isSilent && { tone: "bad", text: "No answer" };
  const { tone, text } = other || shown;
  show("state", pill(tone, text));
  show("age", `updated ${age} ago`);
  document.title = `${text}${other ? ` for ${age}` : ""} · shuntly ${location.host}`;
  document.body.classList.toggle("stale", Boolean(other));
  const advice = "All below is from before then. Check that its process runs, and that this browser can reach it.";
  show("silence", isSilent && notice({ tone: "bad", title: `shuntly has not answered for ${age}`, advice }));
}

/**
 * @param {Status} status
 * @returns {{ tone: string, text: string }}
 */
function draw(status) {
  const found = problems(status);
  show("problems", ...found.map(notice));
  show("facts", ...facts(status));
  for (const [id, plot] of Object.entries(PLOTS)) show(id, ...card(plot, status.history));
  drawPools(status, rates);
  drawHotKeys(status);
  follow(status);
  show("routes", routes(status, rates));
  show("listeners", ...status.listeners.map(listener));
  offerRestart(status);
  show("fleet", ...fleet(status.fleet));
  return verdict(status, found);
}

/**
 * @param {Status} status
 * @returns {Element[]}
 */
function facts(status) {
  const [first, ...others] = status.listeners;
  const all = Object.entries({
    "listens on": first ? `${first.address}${others.length > 0 ? ` and ${others.length} more` : ""}` : null,
    version: status.version,
    up: span(status.uptime_seconds),
    zone: status.zone,
    generation: status.config.generation,
    threads: status.threads,
    connections: status.connections,
    buffers: `${bytes(status.buffer_bytes)} of ${bytes(status.buffer_limit_bytes)}`,
  });
  const known = all.filter(([, value]) => value !== null);
  return known.map(([name, value]) => make("div", make("dt", name), make("dd", String(value))));
}

/**
 * @param {Status["listeners"][number]} listener
 * @returns {Element}
 */
function listener({ name, address, pool }) {
  return make("li", name !== address && `${name} `, make("code", address), " ", pool && make("small", `tied to pool ${pool}`));
}

/**
 * @param {Status["fleet"]} fleet
 * @returns {Element[]}
 */
function fleet({ notices: open, lapses }) {
  /** @type {(tone: string, label: string, address: string, text: string) => Element} */
  const line = (tone, label, address, text) => make("p", pill(tone, label), " ", make("code", address), ` ${text}`);
  const lines = [
    ...open.map((it) => line("warn", "notice", it.server, `has had undelivered writes for ${span(it.age_seconds)}.`)),
    ...lapses.map(({ server: address, meaning, count: times, last_seconds_ago: ago }) =>
      line("bad", "lapse", address, `${span(ago)} ago${times > 1 ? `, ${plural(times, "time")}` : ""}: ${meaning}.`),
    ),
  ];
  return lines.length > 0 ? lines : [make("p.quiet", "No open notice, and no lapse.")];
}

pause.addEventListener("click", () => {
  isPaused = !isPaused;
  pause.textContent = isPaused ? "Resume" : "Pause";
  tick();
});
setInterval(tick, TICK_MS);
refresh();
