// A card with the latest value of a few figures and their curves over the last minutes.

import { having, make } from "./dom.js";

/**
 * @typedef {import("./status.js").Point} Point
 * @typedef {{ field: keyof Point, label: string, tone: string }} Series
 * @typedef {{ title: string, series: Series[], format: import("./format.js").Format, top?: number }} Plot
 */

const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [400, 128, 46, 6, 110];
const MINUTES = 5;

/**
 * @param {Plot} plot
 * @param {Point[]} points Oldest first.
 * @returns {Element[]}
 */
export function card(plot, points) {
  const readings = plot.series.map(({ field, label, tone }) =>
    make(`div.${tone}`, make("b", plot.format(points.at(-1)?.[field] ?? null)), make("small", label)),
  );
  return [make("h2", plot.title), make("div.readings", ...readings), chart(plot, points)];
}

/**
 * @param {Plot} plot
 * @param {Point[]} points
 * @returns {Element}
 */
function chart(plot, points) {
  const values = plot.series.flatMap(({ field }) => points.map((point) => point[field] ?? 0));
  const top = plot.top ?? roundUp(Math.max(0, ...values));
  const now = points.at(-1)?.uptime_seconds ?? 0;
  const x = (/** @type {number} */ age) => WIDTH - (age / (60 * MINUTES)) * (WIDTH - LEFT);
  const y = (/** @type {number} */ value) => BOTTOM - (value / top) * (BOTTOM - TOP);
  const svg = having(make("svg"), { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": plot.title });
  for (const value of [0, top / 2, top]) {
    svg.append(having(make("line"), { x1: LEFT, x2: WIDTH, y1: y(value), y2: y(value) }));
    svg.append(label(value ? plot.format(value) : "0", LEFT - 6, y(value) + 4, "end"));
  }
  svg.append(label("now", WIDTH, HEIGHT - 2, "end"));
  for (let minutes = 1; minutes <= MINUTES; minutes++) {
    svg.append(label(`−${minutes}m`, x(60 * minutes), HEIGHT - 2, "middle"));
  }
  for (const { field, tone } of plot.series) {
    const spots = points.map((point) => {
      const [across, value] = [x(now - point.uptime_seconds), point[field]];
      return value === null || across < LEFT ? null : [across.toFixed(1), y(value).toFixed(1)];
    });
    svg.append(...curve(spots, tone));
  }
  return svg;
}

/**
 * @param {(string[] | null)[]} spots A null leaves a gap.
 * @param {string} tone
 * @returns {Element[]}
 */
function curve(spots, tone) {
  let [line, area] = ["", ""];
  spots.forEach((spot, index) => {
    if (!spot) return;
    if (!spots[index - 1]) {
      line += `M${spot}`;
      area += `M${spot[0]},${BOTTOM}`;
    }
    line += `L${spot}`;
    area += spots[index + 1] ? `L${spot}` : `L${spot}V${BOTTOM}Z`;
  });
  return [having(make(`path.area.${tone}`), { d: area }), having(make(`path.curve.${tone}`), { d: line })];
}

/**
 * @param {string} text
 * @param {number} x
 * @param {number} y
 * @param {string} anchor
 * @returns {Element}
 */
function label(text, x, y, anchor) {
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
