
// Filling the page from its data. Text is only ever set as text.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

function element(parent, name, text = "", className = "") {
  return Object.assign(parent.appendChild(document.createElement(name)), { textContent: text, className });
}

byId("theme").addEventListener("click", () => {
  const root = document.documentElement;
  const dark = root.dataset.theme ? root.dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  root.dataset.theme = dark ? "light" : "dark";
});

const pictured = data.rows.filter((row) => Object.hasOwn(data.profiles, row.key));

function draw() {
  const row = pictured[byId("shown").selectedIndex], profile = data.profiles[row.key];
  byId("diagnosis").textContent = row.reason;
  const tokens = profile.sampled ? "the sampled tokens" : "tokens";
  byId("map-note").textContent = `the largest |z| in each cell; ${tokens} go down, columns across`;
  byId("map").replaceChildren(errorMap(profile, data.scales.map_steps));
  byId("distribution").replaceChildren(distribution(profile, data.scales.z_range));
  byId("slots").replaceChildren(bars(profile.by_slot, (n) => (n ? n - 1 : "base"), NARROW, "The error by slot"));
  byId("experts").replaceChildren(bars(profile.by_expert, (n) => n * profile.expert_step, WIDE, "The error by expert"));
}

function choose(row) {
  if (!pictured.includes(row)) return;
  byId("shown").selectedIndex = pictured.indexOf(row);
  draw();
  byId("errors").scrollIntoView();
}

function showFeatures({ surveyed, judged, counts }) {
  const of = surveyed < judged ? `an even sample of ${surveyed} of the ${judged}` : `the ${judged}`;
  byId("features-note").textContent = `How many of ${of} judged cases had each feature.`;
  for (const [name, values] of Object.entries(counts)) {
    const line = element(byId("features"), "p");
    element(line, "strong", `${name.replaceAll("_", " ")} `);
    const ordered = Object.entries(values).sort(([a], [b]) => a.localeCompare(b, "en", { numeric: true }));
    for (const [value, count] of ordered) element(line, "span", `${value} ×${count}`);
  }
}

const COLUMNS = [
  ["status", "status"], ["label", "case"], ["budget_used", "budget used"],
  ["absolute", "abs. error"], ["relative", "rel. error"], ["ulps", "ULPs"],
];
const PAGE = 50;
const view = { key: "budget_used", direction: -1, shown: PAGE };

function showCases() {
  const words = byId("filter").value.toLowerCase().split(/\s+/);
  const text = (row) => `${row.status} ${row.label} ${row.dtype} ${row.reason} ${row.key}`.toLowerCase();
  const rows = data.rows.filter((row) => words.every((word) => text(row).includes(word)));
  // A crash has no figures, and is worse than any.
  const value = (row) => row[view.key] ?? (["fail", "crash", "timeout"].includes(row.status) ? Infinity : -1);
  rows.sort((a, b) => view.direction * (value(a) < value(b) ? -1 : value(a) > value(b) ? 1 : 0));
  const body = byId("cases").tBodies[0];
  body.replaceChildren();
  for (const row of rows.slice(0, view.shown)) {
    const line = element(body, "tr");
    element(line, "td", row.status, row.status);
    const cell = element(line, "td", "", "label"), drawable = pictured.includes(row);
    const name = element(cell, drawable ? "a" : "span", row.label);
    if (drawable) Object.assign(name, { href: "#errors", onclick: () => choose(row) });
    if (row.reason) element(cell, "div", row.reason);
    const used = row.budget_used;
    element(line, "td", used === null ? "-" : used < 10 ? `${Math.round(100 * used)}%` : `${figure(used)}×`, "number");
    for (const [key] of COLUMNS.slice(3)) element(line, "td", figure(row[key]), "number");
  }
  const held = data.rows.length < data.total ? `, chosen from the run's ${data.total}; JUnit XML lists all` : "";
  byId("count").textContent = `${rows.length} of ${data.rows.length} cases${held}`;
  byId("more").hidden = rows.length <= view.shown;
  COLUMNS.forEach(([key], n) => {
    const order = view.direction > 0 ? "ascending" : "descending";
    byId("cases").rows[0].cells[n].setAttribute("aria-sort", key === view.key ? order : "none");
  });
}

COLUMNS.forEach(([key, title], n) => {
  const head = element(byId("cases").rows[0], "th", "", n > 1 ? "number" : "");
  element(head, "button", title);
  head.addEventListener("click", () => {
    Object.assign(view, { key, direction: key === view.key ? -view.direction : n > 1 ? -1 : 1 });
    showCases();
  });
});
byId("filter").addEventListener("input", showCases);
byId("more").addEventListener("click", () => {
  view.shown *= 4;
  showCases();
});
showCases();
showFeatures(data.features);

const measured = data.rows.filter((row) => row.budget_used && row.size);
if (measured.length) {
  byId("sizes").hidden = false;
  byId("scatter").append(scatter(measured, choose));
}
if (pictured.length) {
  byId("errors").hidden = false;
  for (const row of pictured) element(byId("shown"), "option", `${row.status}  ${row.label}`);
  byId("shown").addEventListener("change", draw);
  draw();
}
