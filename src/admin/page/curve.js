// "How much memory do I need?": the hit ratio that a pool would have at each size.

import { having, make } from "./dom.js";
import { bytes, percent } from "./format.js";
import { BOTTOM, HEIGHT, LEFT, WIDTH, frame, label, trace } from "./plot.js";

/** @import { Pool } from "./status.js" */

/** Room for the last label. */
const RIGHT = WIDTH - 24;
const MOST_LABELS = 5;

/** @type {import("./format.js").Format} */
const rounded = (ratio) => percent(ratio === null ? null : Math.round(100 * ratio) / 100);

/**
 * @param {Pool} pool
 * @returns {Element | null} Null until there have been enough reads.
 */
export function curve({ curve: points, store }) {
  const [first, last] = [points[0], points.at(-1)];
  if (!last) return null;
  const at = (/** @type {number} */ memory) => points.find((it) => Math.abs(it.memory_bytes / memory - 1) < 0.01);
  const sizes = store ? Object.entries({ Half: store.limit_bytes / 2, Twice: store.limit_bytes * 2 }) : [];
  const lines = sizes.flatMap(([times, memory]) => {
    const point = at(memory);
    return point ? [`${times} the memory, ${bytes(memory)}, would give ${rounded(point.hit_ratio)} hits.`] : [];
  });
  const enough = points.find((it) => it.hit_ratio > last.hit_ratio - 0.01) ?? last;
  if (last.hit_ratio < last.actual_hit_ratio - 0.05) {
    lines.push("The curve is still too low: the pool has items from before this proxy started, or from other proxies.");
  } else if (store && enough === last) {
    lines.push(`${bytes(last.memory_bytes)} would give ${rounded(last.hit_ratio)}.`);
  } else {
    const memory = `${bytes(enough.memory_bytes)}${store ? "" : " over all its servers"}`;
    lines.push(`${memory} would give ${rounded(enough.hit_ratio)} hits, and more would add less than a point so far.`);
  }
  const text = make("div", make("h3", "Hit ratio by memory"), ...lines.map((it) => make("p", it)));
  const real = `${rounded(first.actual_hit_ratio)}${first === last ? "" : ", the dashed line"}`;
  text.append(make("p", make("small", `Predicted from this proxy's requests, whose real hit ratio is ${real}.`)));
  return make("div.memory", text, first !== last && plot(points, store ? at(store.limit_bytes) : undefined));
}

/**
 * @param {Pool["curve"]} points At least two.
 * @param {Pool["curve"][number]} [own] That for the memory which the pool has.
 * @returns {Element}
 */
function plot(points, own) {
  const steps = points.map((it) => Math.log2(it.memory_bytes / points[0].memory_bytes));
  const x = (/** @type {number} */ index) => LEFT + ((RIGHT - LEFT) * steps[index]) / Math.max(...steps);
  const spoken = points.map((it) => `${rounded(it.hit_ratio)} with ${bytes(it.memory_bytes)}`).join(", ");
  const { svg, y } = frame(`Hit ratio by memory: ${spoken}`, 1, percent);
  const real = y(points[0].actual_hit_ratio);
  svg.append(...trace(points.map((it, index) => [x(index), y(it.hit_ratio)]), "blue"));
  svg.append(having(make("path.curve.dashed.good"), { d: `M${LEFT},${real}H${WIDTH}` }));
  const [stride, anchor] = [Math.ceil(points.length / MOST_LABELS), own ? points.indexOf(own) : points.length - 1];
  points.forEach((point, index) => {
    svg.append(having(make("circle.blue"), { cx: x(index), cy: y(point.hit_ratio), r: 3 }));
    if ((index - anchor) % stride === 0) svg.append(label(bytes(point.memory_bytes), x(index), HEIGHT - 2, "middle"));
    if (point === own) svg.append(label("now", x(index), BOTTOM - 5, "middle"));
  });
  return svg;
}
