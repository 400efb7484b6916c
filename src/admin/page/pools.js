// A card for each pool: its servers or its store, and its miss-ratio curve.

import { curve } from "./curve.js";
import { bar, find, having, make, pill, show } from "./dom.js";
import { bytes, count, latency, percent, plural, span } from "./format.js";
import { refill } from "./problems.js";

/** @import { Disk, Pool, Rates, Server, Status, Store } from "./status.js" */

/** Each state's tone and words, worst first. */
export const STATES = {
  down: ["bad", "down"],
  failing: ["bad", "failing"],
  slow: ["warn", "slow"],
  hung_up: ["warn", "hung up"],
  up: ["good", "up"],
  idle: ["plain", "idle"],
  unreached: ["plain", "not reached"],
};
const COLUMNS = ["Requests/s", "Hits", "p50", "p99", "Errors", "Owed keys"];
/** A larger pool shows this many servers until it is asked for all. */
const FEW = 8;

/** The names of the pools that show all their servers. */
const opened = new Set();
let redraw = () => {};

/**
 * @param {Status} status
 * @param {Rates} rates
 */
export function drawPools({ pools }, rates) {
  redraw = () => show("pools", ...pools.map((it) => pool(it, rates)));
  redraw();
}

/**
 * @param {Pool} it
 * @param {Rates} rates
 * @returns {Element}
 */
function pool(it, rates) {
  const { name, replicas, warming, home, store } = it;
  const title = make(
    "h2",
    `Pool ${name}`,
    make("small", store ? "embedded" : plural(it.servers.length, "server")),
    replicas > 1 && make("small", `${replicas} replicas`),
    warming && pill("blue", "warming"),
    home !== "own" && pill("blue", home === "waiting" ? "waiting for the fleet" : "a member is away"),
    make("small", traffic(it, rates)),
  );
  return make("section", title, ...(store ? memory(name, store, rates) : table(it)), curve(it));
}

/**
 * @param {Pool} pool
 * @param {Rates} rates
 * @returns {string}
 */
function traffic({ name, requests }, rates) {
  const total = Object.values(requests).reduce((sum, it) => sum + it, 0);
  const [hits, misses] = ["hit", "miss"].map((result) => rates.of(`${result} ${name}`, requests[result]) ?? 0);
  const rate = `${count(rates.of(`pool ${name}`, total))} requests/s`;
  if (hits + misses > 0) return `${rate} · ${percent(hits / (hits + misses))} hits`;
  const reads = requests.hit + requests.miss;
  return reads > 0 ? `${rate} · ${percent(requests.hit / reads)} hits since the start` : rate;
}

/**
 * @param {string} name
 * @param {Store} store
 * @param {Rates} rates
 * @returns {Element[]}
 */
function memory(name, { items, bytes: used, limit_bytes: limit, evictions, disk: onDisk }, rates) {
  const held = `${plural(items, "item")} · ${bytes(used)} of ${bytes(limit)}`;
  const use = make("div.store", `${held} · ${count(rates.of(`evictions ${name}`, evictions))} evictions/s`, bar(used / limit));
  return onDisk ? [use, disk(onDisk)] : [use];
}

/**
 * @param {Disk} disk
 * @returns {Element}
 */
function disk({ up, items, bytes: used, limit_bytes: limit }) {
  if (!up) return make("p", pill("bad", "disk given up"));
  if (limit === null) return make("p.quiet", "Its items are saved when it stops.");
  return make("div.store", `${count(items)} of them on disk · ${bytes(used)} of ${bytes(limit)}`, bar(used / limit));
}

/**
 * Servers that need a look come first. The others keep the config's order, so that rows stay put.
 * @param {Server} server
 * @returns {number}
 */
function urgency({ state, refill: filling, drain, owed_keys: owed, forgotten_writes: forgotten }) {
  const [states, isBusy] = [Object.keys(STATES), filling || drain || owed || forgotten];
  return Math.min(states.indexOf(state), states.indexOf("up") - (isBusy ? 0.5 : 0));
}

/**
 * @param {Pool} pool
 * @returns {Element[]}
 */
function table({ name, servers }) {
  if (servers.length === 0) return [make("p.quiet", "No server has been discovered yet.")];
  const rows = [...servers].sort((a, b) => urgency(a) - urgency(b)).slice(0, opened.has(name) ? Infinity : FEW);
  const head = make("tr", ...["Server", "State", ...COLUMNS].map((it) => having(make("th", it), { scope: "col" })));
  const all = make("table", make("thead", head), make("tbody", ...rows.map(server)));
  if (servers.length <= FEW) return [all];
  const tally = Object.entries(STATES).flatMap(([state, [, words]]) => {
    const many = servers.filter((it) => it.state === state).length;
    return many > 0 ? [`${many} ${words}`] : [];
  });
  const toggle = make("button", opened.has(name) ? `Show only ${FEW}` : `Show all ${servers.length}`);
  having(toggle, { type: "button", value: name, "aria-expanded": String(opened.has(name)) });
  return [make("p.tally", tally.join(" · "), toggle), all];
}

/**
 * @param {Server} it
 * @returns {Element}
 */
function server(it) {
  const { recent, answered_seconds_ago: answered, forgotten_writes: forgotten } = it;
  const figures = [
    make("td", count(recent.requests_per_second)),
    make("td", percent(recent.hit_ratio)),
    make("td", latency(recent.p50_seconds)),
    make("td", latency(recent.p99_seconds)),
    make(recent.errors_per_second ? "td.bad" : "td", count(it.errors)),
    make(it.owed_keys ? "td.bad" : "td", count(it.owed_keys)),
  ];
  const remarks = [
    it.name,
    it.zone && `zone ${it.zone}`,
    it.state === "idle" && answered !== null && `last answered ${span(answered)} ago`,
    forgotten > 0 && plural(forgotten, "forgotten write"),
    it.drain && (it.drain === "done" ? "can be switched off" : "draining"),
    refill(it),
  ];
  const progress = it.refill && it.refill.state !== "on_reads" && bar(it.refill.percent / 100);
  const head = make("th", make("code", it.address), " ", make("small", remarks.filter(Boolean).join(" · ")), progress ?? null);
  const [tone, words] = STATES[it.state];
  return make(
    "tr",
    having(head, { scope: "row" }),
    make("td.state", pill(tone, words)),
    ...figures.map((cell, index) => having(cell, { "data-label": COLUMNS[index] })),
  );
}

find("pools", HTMLElement).addEventListener("click", ({ target }) => {
  if (!(target instanceof HTMLButtonElement)) return;
  if (!opened.delete(target.value)) opened.add(target.value);
  redraw();
});
