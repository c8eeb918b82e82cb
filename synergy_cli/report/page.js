// Renders the selected figures. User text is inserted only as text nodes and options, never as HTML.
const getElement = (id) => document.getElementById(id);
const config = JSON.parse(getElement("config").textContent);

const bytes = Uint8Array.from(atob(getElement("packed").textContent), (character) => character.charCodeAt(0));
const text = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).text();
const entries = text.trimEnd().split("\n").map((line) => JSON.parse(line));
const summaries = entries.filter((entry) => !entry.row);
const rows = entries.filter((entry) => entry.row);

/** Replaces the options of a select, preserving the selection if possible. Returns the selected value. */
function setOptions(id, names) {
  const select = getElement(id), previous = select.value, values = [...new Set(names)];
  select.replaceChildren(...values.map((name) => new Option(name, name, false, name === previous)));
  select.disabled = values.length < 2;
  return select.value;
}

function appendElement(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

const renderedById = new Map();

async function renderFigures(id, figures) {
  const container = getElement(id), previous = renderedById.get(id), width = container.clientWidth;
  if (previous?.figures[0] === figures[0] && previous?.width === width) return;
  previous?.views.forEach((view) => view.finalize());
  container.style.minHeight = `${container.clientHeight}px`; // prevents a layout shift while it is empty
  container.replaceChildren();
  const views = await Promise.all(figures.map(({ name, title, caption, chart }) => {
    const figure = appendElement(container, "figure"), figcaption = appendElement(figure, "figcaption");
    figure.dataset.name = name;
    appendElement(figcaption, "h3", { textContent: title });
    appendElement(figcaption, "p", { textContent: caption });
    if (!chart) return null;
    const frame = appendElement(figure, "div", { className: "chart", role: "img", ariaLabel: title });
    const sizing = chart.width ? {} : { width: frame.clientWidth - 2, autosize: { type: "fit-x", contains: "padding" } };
    const options = { config, renderer: "svg", actions: false, ast: true, defaultStyle: false };
    return vegaEmbed(frame, { ...sizing, ...structuredClone(chart) }, options);
  }));
  container.style.minHeight = "";
  renderedById.set(id, { figures, width, views: views.filter(Boolean) });
}

async function updatePage() {
  const method = setOptions("method", summaries.map((entry) => entry.method));
  const methodSummaries = summaries.filter((entry) => entry.method === method);
  const target = setOptions("target", methodSummaries.map((entry) => entry.target));
  const summary = methodSummaries.find((entry) => entry.target === target);
  await renderFigures("overall", summary.figures);

  getElement("effect-section").hidden = !summary.effects.length;
  await renderFigures("effects", summary.effects);

  const pair = setOptions("pair", summary.pairs.map(([name]) => name));
  getElement("pair-section").hidden = !summary.pairs.length;
  getElement("pair").parentElement.hidden = !pair;
  await renderFigures("of-pair", summary.pairs.filter(([name]) => name === pair).map(([, figure]) => figure));

  const row = setOptions("row", rows.map((entry) => entry.row));
  const rowExplanations = rows.filter((entry) => entry.row === row && entry.method === method);
  const explanation = rowExplanations.find((entry) => entry.target === target) ?? rowExplanations[0];
  getElement("row-note").textContent = !explanation ? "This row has no values by this method."
    : explanation.target === target ? "" : `This row was explained for the target ${explanation.target}.`;
  await renderFigures("of-row", explanation?.figures ?? []);
}

// Updates are serialized, so that a slow one can't overwrite a later one.
let queue = Promise.resolve(), pendingCount = 0;
function scheduleUpdate() {
  const main = document.querySelector("main");
  main.ariaBusy = String(++pendingCount > 0);
  queue = queue.then(updatePage).catch(console.error).then(() => (main.ariaBusy = String(--pendingCount > 0)));
}

let resizeTimer;
addEventListener("change", scheduleUpdate);
addEventListener("resize", () => {
  clearTimeout(resizeTimer);
  resizeTimer = setTimeout(scheduleUpdate, 150);
});
scheduleUpdate();
