
"use strict";
// Each chart is a function from data to an SVG element. Colours are the style sheet's, so that they follow the theme.

const SVG = "http://www.w3.org/2000/svg";
const WIDE = 720, NARROW = 350;

function shape(parent, name, attributes, text) {
  const node = parent.appendChild(document.createElementNS(SVG, name));
  for (const [key, value] of Object.entries(attributes)) node.setAttribute(key, value);
  if (text !== undefined) node.textContent = text;
  return node;
}

function explained(node, text) {
  shape(node, "title", {}, text);
}

function figure(value) {
  if (value === null || value === undefined) return "-";
  return value === 0 || (value >= 0.001 && value < 1e5) ? String(Number(value.toPrecision(2))) : value.toExponential(1);
}

// A drawing area, with functions from shares of its width and height to coordinates.
function frame(width, height, label, below = 22) {
  const svg = document.createElementNS(SVG, "svg");
  svg.setAttribute("viewBox", `0 0 ${width} ${height}`);
  svg.setAttribute("role", "img");
  svg.setAttribute("aria-label", label);
  const left = 50, top = 8, w = width - left - 14, h = height - top - below;
  const x = (share) => left + share * w, y = (share) => top + (1 - share) * h;
  const xTick = (share, text) => shape(svg, "text", { x: x(share), y: y(0) + 14, "text-anchor": "middle" }, text);
  const yTick = (share, text) => shape(svg, "text", { x: left - 5, y: y(share) + 4, "text-anchor": "end" }, text);
  const rule = (share, colour = "var(--rule)") =>
    shape(svg, "line", { x1: x(0), x2: x(1), y1: y(share), y2: y(share), stroke: colour });
  return { svg, w, h, x, y, xTick, yTick, rule };
}

// A logarithmic axis from 10^low to 10^high. Returns the function from a value to its share of the height.
function decades(f, low, high, name) {
  const step = Math.ceil((high - low) / 6);
  for (let power = low; power <= high; power += step) {
    f.rule((power - low) / (high - low));
    f.yTick((power - low) / (high - low), name(10 ** power));
  }
  return (value) => Math.min(1, Math.max(0, (Math.log10(value) - low) / (high - low)));
}

// Blue up to the limit for one element, which is level 128; red and beyond past it.
function heat(level, steps) {
  const ratio = 2 ** ((level - 128) / steps);
  if (level <= 128) return `color-mix(in srgb, var(--calm) ${Math.round(ratio * 80)}%, var(--panel))`;
  return `color-mix(in srgb, var(--worst) ${Math.round(((level - 129) / 126) * 70)}%, var(--bad))`;
}

function errorMap(profile, steps) {
  const f = frame(WIDE, 300, "The largest error by token and column", 48);
  const levels = Uint8Array.from(atob(profile.map), (character) => character.charCodeAt(0));
  const { rows, columns, row_step: down, column_step: across } = profile;
  const perRow = Math.ceil(columns / across);
  const span = (first, step, size) => (step > 1 ? `${first}-${Math.min(size, first + step) - 1}` : first);
  levels.forEach((level, n) => {
    const row = Math.floor(n / perRow) * down, column = (n % perRow) * across;
    const cell = shape(f.svg, "rect", {
      x: f.x(column / columns), width: (Math.min(across, columns - column) / columns) * f.w,
      y: f.y(1 - row / rows), height: (Math.min(down, rows - row) / rows) * f.h,
      class: level > 128 ? "over" : "under", style: `fill: ${heat(level, steps)}`, "shape-rendering": "crispEdges",
    });
    const z = figure(profile.limit * 2 ** ((level - 128) / steps)) + (level === 255 ? " or more" : "");
    explained(cell, `token ${span(row, down, rows)}, column ${span(column, across, columns)}: |z| ${z}`);
  });
  const tickStep = (size, most) => 2 ** Math.max(0, Math.ceil(Math.log2(size / most)));
  for (let at = 0; at < columns; at += tickStep(columns, 12)) f.xTick(at / columns, at);
  for (let at = 0; at < rows; at += tickStep(rows, 10)) f.yTick(1 - (at + 0.5) / rows, at);
  [[0, "exact"], [96, "¼"], [112, "½"], [128, "the limit"], [129, "past it"], [192, "16×"], [255, "250×"]].forEach(
    ([level, name], n) => {
      shape(f.svg, "rect", { x: f.x(n / 8), y: 283, width: 12, height: 12, style: `fill: ${heat(level, steps)}` });
      shape(f.svg, "text", { x: f.x(n / 8) + 17, y: 293 }, name);
    },
  );
  return f.svg;
}

// Rounding gives an rms z of 1 at most, give or take chance, so a bar is red from 1.5 on.
function bars(values, name, width, label) {
  const f = frame(width, 150, label);
  const tallest = Math.max(1, ...values.filter((value) => value !== null));
  const share = decades(f, -2, Math.min(4, Math.floor(Math.log10(tallest)) + 1), figure);
  const slot = 1 / Math.max(values.length, 4), every = Math.ceil(values.length / (width / 40));
  values.forEach((value, n) => {
    if (n % every === 0) f.xTick((n + 0.5) * slot, name(n));
    if (value === null) return;
    const bar = shape(f.svg, "rect", {
      x: f.x((n + 0.12) * slot), width: 0.76 * slot * f.w, y: f.y(share(value)), height: share(value) * f.h,
      class: value > 1.5 ? "over" : "under", fill: value > 1.5 ? "var(--bad)" : "var(--calm)",
    });
    explained(bar, `${name(n)}: ${figure(value)}`);
  });
  f.rule(share(1), "var(--faint)");
  return f.svg;
}

function distribution(profile, range) {
  const f = frame(NARROW, 280, "The distribution of z, observed and predicted");
  const share = decades(f, -5, 0, (value) => `${figure(100 * value)}%`);
  const shares = (counts) => counts.map((count) => count / Math.max(1, counts.reduce((a, b) => a + b)));
  const bins = profile.observed.length;
  shares(profile.observed).forEach((value, n) => {
    const beyond = n === 0 || n === bins - 1;
    shape(f.svg, "rect", {
      x: f.x(n / bins), width: (0.85 * f.w) / bins, y: f.y(share(value)), height: share(value) * f.h,
      fill: beyond ? "var(--bad)" : "var(--calm)",
    });
  });
  const points = shares(profile.predicted).map((value, n) => `${f.x((n + 0.5) / bins)},${f.y(share(value))}`);
  shape(f.svg, "polyline", { points: points.join(" "), fill: "none", stroke: "var(--ink)", "stroke-width": 1.5 });
  for (const z of [-6, -3, 0, 3, 6]) f.xTick((z + range) / (2 * range), z === -6 ? "≤−6" : z === 6 ? "≥6" : z);
  return f.svg;
}

function scatter(rows, choose) {
  const f = frame(1080, 260, "The share of the budget used, against the size of the case");
  const sizes = rows.map((row) => Math.log10(row.size));
  const low = Math.floor(Math.min(...sizes)), high = Math.floor(Math.max(...sizes)) + 1;
  const top = Math.min(3, Math.max(1, Math.ceil(Math.log10(Math.max(...rows.map((row) => row.budget_used))))));
  const share = decades(f, -1, top, (value) => (value > 1 ? `${value}×` : `${figure(100 * value)}%`));
  for (let power = low; power <= high; power++) f.xTick((power - low) / (high - low), `1e${power}`);
  f.rule(share(1), "var(--bad)");
  rows.forEach((row, n) => {
    const dot = shape(f.svg, "circle", {
      cx: f.x((sizes[n] - low) / (high - low)), cy: f.y(share(row.budget_used)), r: rows.length > 500 ? 2 : 3.5,
      fill: { pass: "var(--calm)", fail: "var(--bad)" }[row.status] ?? "var(--unsure)", opacity: 0.7,
    });
    explained(dot, `${row.label}: ${figure(100 * row.budget_used)}%`);
    dot.addEventListener("click", () => choose(row));
  });
  return f.svg;
}
