// A line through points, which follows the card's width.

import { h } from "./dom.js";

const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [320, 150, 44, 8, 128];

/** `points` are [x, y] with x rising. `sayX` and `sayY` put a value in words. */
export function lineChart(title, points, { low, high, sayX, sayY }) {
  const [first, last] = [points[0][0], points.at(-1)[0]];
  const x = (value) => LEFT + (WIDTH - LEFT - 6) * (last > first ? (value - first) / (last - first) : 1);
  const y = (value) => BOTTOM - ((BOTTOM - TOP) * (value - low)) / (high - low);
  const line = `M${points.map(([across, up]) => `${x(across)},${y(up)}`).join("L")}`;
  const level = (value) => [
    h("line", { x1: LEFT, x2: WIDTH, y1: y(value), y2: y(value) }),
    h("text", { x: LEFT - 6, y: y(value) + 4, "text-anchor": "end" }, sayY(value)),
  ];
  return h(
    "svg.chart",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": title },
    [low, (low + high) / 2, high].flatMap(level),
    h("path.area", { d: `${line}V${BOTTOM}H${x(first)}Z` }),
    h("path.curve", { d: line }),
    h("circle", { cx: x(last), cy: y(points.at(-1)[1]), r: 3.5 }),
    last > first && h("text", { x: LEFT, y: HEIGHT - 4 }, sayX(first)),
    h("text", { x: WIDTH, y: HEIGHT - 4, "text-anchor": "end" }, sayX(last)),
  );
}
