// Building elements. Strings become text nodes, so nothing from a run is ever read as markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) node.setAttribute(name, value);
  }
  node.append(...children.flat().filter((child) => child != null && child !== false));
  return node;
}

const html = (tag, attributes = {}, ...children) =>
  fill(document.createElement(tag), attributes, children);

const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const stateClass = (state) => `state-${state.replaceAll(" ", "-")}`;

const swatch = (kind, label) =>
  html("span", { class: "key" }, html("i", { class: `swatch ${kind}` }), label);

const panel = (id, title, aside, ...content) =>
  html(
    "section",
    { id, class: "panel" },
    html("header", {}, html("h2", {}, title), html("div", { class: "aside" }, aside)),
    ...content,
  );

const short = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 4 });
const whole = new Intl.NumberFormat("en", { maximumFractionDigits: 0 });

function duration(seconds) {
  if (seconds === 0) return "0";
  if (seconds < 1) return `${+(seconds * 1000).toPrecision(3)} ms`;
  if (seconds < 100) return `${+seconds.toPrecision(3)} s`;
  const [major, minor, ratio] = seconds < 3600 ? ["min", "s", 1] : ["h", "min", 60];
  const count = Math.round(seconds / ratio);
  return `${Math.floor(count / 60)} ${major}` + (count % 60 ? ` ${count % 60} ${minor}` : "");
}
