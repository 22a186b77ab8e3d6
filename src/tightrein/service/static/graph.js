// A graph's picture, top to bottom. Every edge passes through points of its own, so it never runs under a node.
import { h, svg } from "./dom.js";
import { t } from "./words.js";

const [START, END, ROW, HEIGHT, GAP] = [" ", "END", 38, 32, 16]; // no node can have either name
const ANSWERS = new Map([["True", t("Yes")], ["False", t("No")], ["…", t("Others")]]);
const shorten = (text) => ([...text].length > 22 ? `${[...text].slice(0, 21).join("")}…` : text);
const widthOf = (text, size) => [...text].reduce((sum, letter) => sum + size * (letter > "\u2e7f" ? 1 : 0.6), 0);
const apart = (left, right) => (left.width + right.width) / 2 + GAP + left.room;
const mean = (points) => points.reduce((sum, point) => sum + point.x, 0) / points.length;

/** Gives each node a row below all that lead to it, leaving out the edges that close a loop. */
function rank(nodes, edges) {
  const order = [];
  (function visit(node) {
    node.state = "open";
    for (const edge of edges.filter(({ from }) => from === node)) {
      edge.back = edge.to.state === "open";
      if (!edge.to.state) visit(edge.to);
    }
    node.state = "closed";
    order.unshift(node);
  })(nodes.get(START));
  for (const node of order) {
    for (const { from, to, back } of edges) if (from === node && !back) to.row = Math.max(to.row, node.row + 2);
  }
  nodes.get(END).row = 2 + Math.max(...order.filter(({ name }) => name !== END).map(({ row }) => row));
}

/** Sweeps down and up, moving each point towards its neighbours as far as its row has room. */
function place(points) {
  const rows = [];
  for (const point of points) (rows[point.row] ??= []).push(point);
  for (let sweep = 0; sweep < 9; sweep++) {
    for (const row of sweep % 2 ? [...rows].reverse() : rows) {
      for (const point of row) {
        const near = sweep > 4 ? [...point.above, ...point.below] : sweep % 2 ? point.below : point.above;
        point.x = near.length ? mean(near) : point.x;
      }
      const wanted = mean(row.sort((a, b) => a.x - b.x));
      row.reduce((left, point) => {
        point.x = Math.max(point.x, left.x + apart(left, point));
        return point;
      });
      const drift = mean(row) - wanted;
      for (const point of row) point.x -= drift;
    }
  }
  for (const row of rows.flatMap((row) => [row, row])) straighten(row);
}

/** A point that only continues the one above goes straight below it, where there is room. */
function straighten(row) {
  row.forEach((point, index) => {
    if (point.above.length !== 1 || point.above[0].below.length !== 1) return;
    const [left, right] = [row[index - 1], row[index + 1]];
    const wanted = Math.max(point.above[0].x, left ? left.x + apart(left, point) : -Infinity);
    point.x = Math.min(wanted, right ? right.x - apart(point, right) : Infinity);
  });
}

function layOut({ start, edges: arrows }) {
  const point = (row, width) => ({ row, width, x: 0, room: 0, above: [], below: [] });
  const [nodes, joined] = [new Map(), new Map()];
  const node = (name) => {
    const title = name === START ? t("Start") : name === END ? t("End") : shorten(name);
    return nodes.get(name) ?? nodes.set(name, { name, title, ...point(0, widthOf(title, 13) + 30) }).get(name);
  };
  for (const [from, label, to] of [[START, null, start], ...arrows]) {
    const key = JSON.stringify([from, to]);
    const edge = joined.get(key) ?? { key, from: node(from), to: node(to), labels: [], branch: label != null };
    if (label != null && label !== to) edge.labels.push(ANSWERS.get(label) ?? label);
    joined.set(key, edge);
  }
  const [edges, points] = [[...joined.values()], [...nodes.values()]];
  rank(nodes, edges);
  for (const edge of edges) {
    const [top, bottom] = edge.back ? [edge.to, edge.from] : [edge.from, edge.to];
    edge.label = shorten(edge.labels.join(", "));
    if (top === bottom) top.room = 34 + widthOf(edge.label, 12);
    const between = Array.from({ length: bottom.row - top.row - 1 }, (_, index) => point(top.row + index + 1, 4));
    if (!between.length) continue;
    edge.mark = between.at(edge.back ? -1 : 0); // a label sits by the node that chooses
    edge.mark.width += widthOf(edge.label, 12);
    (edge.chain = [top, ...between, bottom]).reduce((upper, lower) => {
      upper.below.push(lower);
      lower.above.push(upper);
      return lower;
    });
    points.push(...between);
  }
  place(points);
  return { nodes, edges, points };
}

function curve({ from, chain, back }) {
  if (!chain) return `M${from.x + from.width / 2},${from.row * ROW - 8} c30,-14 30,30 2,16`;
  const port = (node, others, other) => {
    const place = [...others].sort((a, b) => a.x - b.x).indexOf(other) - (others.length - 1) / 2;
    return node.x + place * Math.min(18, (node.width - 20) / others.length);
  };
  const [top, bottom] = [chain[0], chain.at(-1)];
  const stops = [
    [port(top, top.below, chain[1]), top.row * ROW + HEIGHT / 2 + 1],
    ...chain.slice(1, -1).flatMap(({ x, row }) => (row % 2 ? [0] : [-12, 12]).map((dy) => [x, row * ROW + dy])),
    [port(bottom, bottom.above, chain.at(-2)), bottom.row * ROW - HEIGHT / 2 - 1],
  ];
  if (back) stops.reverse();
  const bend = ([x, y], [fromX, fromY]) => `C${fromX},${(y + fromY) / 2} ${x},${(y + fromY) / 2} ${x},${y}`;
  return stops.map((stop, index) => (index ? bend(stop, stops[index - 1]) : `M${stop}`)).join(" ");
}

export function graph({ shape, path, status }) {
  const { nodes, edges, points } = layOut(shape);
  const walk = [START, ...path, ...(status === "done" ? [END] : [])];
  const taken = new Set(walk.slice(1).map((name, index) => JSON.stringify([walk[index], name])));
  const left = Math.min(...points.map(({ x, width }) => x - width / 2)) - 24;
  const width = Math.max(...points.map(({ x, width, room }) => x + width / 2 + room)) + 24 - left;
  const height = nodes.get(END).row * ROW + 2 * HEIGHT;
  const head = (id) => svg("marker", { id, refX: 6, refY: 4, markerWidth: 8, markerHeight: 8, orient: "auto",
    markerUnits: "userSpaceOnUse" }, svg("path", { d: "M0,0.5 L7,4 L0,7.5 z" }));
  const line = (edge) =>
    svg("path", { d: curve(edge), class: `edge ${taken.has(edge.key) ? "taken" : edge.branch ? "branch" : ""}` });
  const label = ({ label, from, mark = { x: from.x + (from.width + from.room) / 2 + 14, row: from.row } }) =>
    label && svg("text", { class: "label", x: mark.x, y: mark.row * ROW }, label);
  const box = ({ name, title, x, row, width }) => {
    const [visits, y] = [walk.filter((each) => each === name).length, row * ROW];
    const here = status !== "done" && name === walk.at(-1) ? `here ${status}` : "";
    const rx = [START, END].includes(name) ? 16 : 7;
    return svg("g", { class: `node ${visits ? "taken" : ""} ${here}` }, svg("title", name),
      svg("rect", { x: x - width / 2, y: y - HEIGHT / 2, width, height: HEIGHT, rx }),
      svg("text", { x, y }, title),
      visits > 1 && svg("text", { class: "label visits", x: x - width / 2 - 13, y }, `×${visits}`));
  };
  const told = t("Path taken: {0}", path.join(" → "));
  const style = { maxWidth: `${width}px`, minWidth: `${width * 0.7}px` };
  return h(".graph", { tabindex: 0 },
    svg("svg", { viewBox: `${left} ${-HEIGHT} ${width} ${height}`, role: "img", "aria-label": told, style },
      head("arrow"), head("arrow-taken"), edges.map(line), edges.map(label), [...nodes.values()].map(box)));
}
