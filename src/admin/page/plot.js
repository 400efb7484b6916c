// A card with the latest value of a few figures and their curves over the last minutes.

import { having, make } from "./dom.js";
import { span } from "./format.js";

/**
 * @typedef {import("./status.js").Point} Point
 * @typedef {{ field: keyof Point, label: string, tone: string }} Series
 * @typedef {{ title: string, series: Series[], format: import("./format.js").Format, top?: number }} Plot
 */

export const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [400, 130, 50, 6, 110];
const MINUTES = 5;

/**
 * @param {Plot} plot
 * @param {Point[]} points Oldest first.
 * @returns {Element[]}
 */
export function card(plot, points) {
  // A ratio or a latency is null while there is no traffic, and the last that is known stays.
  const latest = points.filter((point) => point[plot.series[0].field] !== null).at(-1);
  const age = (points.at(-1)?.uptime_seconds ?? 0) - (latest?.uptime_seconds ?? Infinity);
  const readings = plot.series.map(({ field, label: name, tone }, index) =>
    make(`div.${tone}.${stroke(index)}`, make("b", plot.format(latest?.[field] ?? null)), make("small", name)),
  );
  const title = make("h2", plot.title, age > 0 && make("small", `as of ${span(age)} ago`));
  return [title, make("div.readings", ...readings), chart(plot, points)];
}

/** Colour alone must not tell two curves apart. */
const stroke = (/** @type {number} */ index) => (index > 0 ? "dashed" : "solid");

/**
 * @param {Plot} plot
 * @param {Point[]} points
 * @returns {Element}
 */
function chart(plot, points) {
  const most = Math.max(0, ...plot.series.flatMap(({ field }) => points.map((point) => point[field] ?? 0)));
  const name = `${plot.title} over the last ${MINUTES} minutes, at most ${plot.format(most)}`;
  const { svg, y } = frame(name, plot.top ?? roundUp(most), plot.format);
  const now = points.at(-1)?.uptime_seconds ?? 0;
  const x = (/** @type {number} */ age) => WIDTH - (age / (60 * MINUTES)) * (WIDTH - LEFT);
  svg.append(label("now", WIDTH, HEIGHT - 2, "end"));
  for (let minutes = 1; minutes <= MINUTES; minutes++) {
    svg.append(label(`−${minutes}m`, x(60 * minutes), HEIGHT - 2, "middle"));
  }
  plot.series.forEach(({ field, tone }, index) => {
    const spots = points.map((point) => {
      const [across, value] = [x(now - point.uptime_seconds), point[field]];
      return value === null || across < LEFT ? null : [across, y(value)];
    });
    svg.append(...trace(spots, `${tone}.${stroke(index)}`));
  });
  return svg;
}

/**
 * An empty plot with its scale, and the height of a value in it.
 * @param {string} name What a screen reader says of it.
 * @param {number} top
 * @param {import("./format.js").Format} format
 * @returns {{ svg: Element, y: (value: number) => number }}
 */
export function frame(name, top, format) {
  const y = (/** @type {number} */ value) => BOTTOM - (value / top) * (BOTTOM - TOP);
  const svg = having(make("svg"), { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": name });
  for (const value of [0, top / 2, top]) {
    svg.append(having(make("line"), { x1: LEFT, x2: WIDTH, y1: y(value), y2: y(value) }));
    svg.append(label(value ? format(value) : "0", LEFT - 6, y(value) + 4, "end"));
  }
  return { svg, y };
}

/**
 * @param {(number[] | null)[]} spots A null leaves a gap.
 * @param {string} classes
 * @returns {Element[]}
 */
export function trace(spots, classes) {
  let [line, area] = ["", ""];
  const dots = spots.flatMap((place, index) => {
    if (!place) return [];
    const spot = place.map((it) => it.toFixed(1));
    if (!spots[index - 1]) {
      line += `M${spot}`;
      area += `M${spot[0]},${BOTTOM}`;
    }
    line += `L${spot}`;
    area += spots[index + 1] ? `L${spot}` : `L${spot}V${BOTTOM}Z`;
    const isAlone = !spots[index - 1] && !spots[index + 1];
    return isAlone ? [having(make(`circle.${classes}`), { cx: spot[0], cy: spot[1], r: 2.5 })] : [];
  });
  return [having(make(`path.area.${classes}`), { d: area }), having(make(`path.curve.${classes}`), { d: line }), ...dots];
}

/**
 * @param {string} text
 * @param {number} x
 * @param {number} y
 * @param {string} anchor
 * @returns {Element}
 */
export function label(text, x, y, anchor) {
  return having(make("text", text), { x, y, "text-anchor": anchor });
}

/**
 * The next round number, whose half is round too.
 * @param {number} value
 * @returns {number}
 */
function roundUp(value) {
  if (value === 0) return 1;
  const power = 10 ** Math.floor(Math.log10(value));
  return power * ([1, 2, 3, 4, 6, 8].find((digit) => digit * power >= value) ?? 10);
}
