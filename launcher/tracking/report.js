// Draws the report's charts with Plotly. A chart is drawn only while it is in view, so a large page stays quick.
"use strict";

const { runs, scatters } = JSON.parse(document.getElementById("data").textContent);
const control = (id) => document.getElementById(id);
const switches = [...document.querySelectorAll("input[data-run]")];
const isShown = (index) => switches[index].checked;
const inView = new Set();
const upToDate = new Set();

// Plotly reads a few HTML tags in its labels, and replaces %{...} in a template.
const asText = (text) => String(text).replace(/[&<>%]/g, (letter) => `&#${letter.charCodeAt(0)};`);
const spansDecades = (values) => values.length > 0 && values.every((value) => value > 0)
  && values.reduce((a, b) => Math.max(a, b)) > 20 * values.reduce((a, b) => Math.min(a, b));

// Return where the steps lie on the chosen x axis, or null if the run did not record it.
function place(run, steps) {
  if (control("axis").value === "step") return steps;
  const axis = run.axes[control("axis").value];
  if (!axis || axis.steps.length < 2) return null;
  let right = 1;
  return steps.map((step) => {
    while (right < axis.steps.length - 1 && axis.steps[right] < step) right++;
    const share = (step - axis.steps[right - 1]) / (axis.steps[right] - axis.steps[right - 1] || 1);
    return axis.values[right - 1] + share * (axis.values[right] - axis.values[right - 1]);
  });
}

// Return the exponential moving average, corrected for its start at zero.
function smoothed(values, decay) {
  let total = 0;
  let weight = 0;
  return values.map((value) => {
    total = decay * total + value;
    weight = decay * weight + 1;
    return total / weight;
  });
}

function lineChart(metric) {
  const traces = [];
  const shapes = [];
  const decay = metric.startsWith("eval_") || metric === "lr" ? 0 : Number(control("smoothing").value);
  const shown = runs.filter((run, index) => isShown(index) && run.curves?.[metric]);
  for (const run of shown.reverse()) {
    const curve = run.curves[metric];
    const steps = decay && curve.means ? curve.meanSteps : curve.steps;
    const x = place(run, steps);
    if (!x) continue;
    const common = { meta: runs.indexOf(run), hovertemplate: `%{y:.5g} at step %{customdata}<br>${asText(run.name)}<extra></extra>` };
    const y = decay ? smoothed(curve.means ?? curve.values, decay) : curve.values;
    const line = { color: run.colour, width: 1.5 };
    traces.push({ ...common, x, y, customdata: steps, line, mode: x.length < 16 ? "lines+markers" : "lines" });
    if (shown.length > 3) continue;
    const worst = run.curves[`worst_${metric}`];
    if (worst && !decay) {
      const marker = { color: run.colour, size: 3, opacity: 0.35 };
      traces.push({ name: "worst", x: place(run, worst.steps), y: worst.values, mode: "markers", marker, hoverinfo: "skip" });
    }
    for (const [name, dash] of [["resumes", "dash"], ["phases", "solid"]]) {
      for (const at of place(run, run[name] ?? [])) {
        shapes.push({ name, type: "line", x0: at, x1: at, yref: "paper", y0: 0, y1: 1, line: { ...line, width: 1, dash } });
      }
    }
  }
  const isLog = /loss|grad_norm/.test(metric) && spansDecades(traces.flatMap((trace) => trace.y));
  const isSize = /tokens_per_s|bytes/.test(metric);
  const yaxis = { type: isLog ? "log" : "linear", rangemode: isSize ? "tozero" : "normal", exponentformat: isSize ? "SI" : "e" };
  return [traces, { shapes, yaxis, xaxis: { title: { text: control("axis").selectedOptions[0].text }, exponentformat: "SI" } }];
}

function layerMap(quantity) {
  const map = runs[control("layers-of").value].layers[quantity];
  if (!map) return [[], {}];
  const trace = {
    type: "heatmap", x: map.steps, y: map.layers.map(asText), z: map.powers, colorscale: "Viridis",
    customdata: map.powers.map((row) => row.map((power) => 10 ** power)), hoverongaps: false,
    hovertemplate: "%{customdata:.2g} at step %{x}<br>%{y}<extra></extra>",
    colorbar: { thickness: 8, title: { text: "log₁₀" } },
  };
  return [[trace], { xaxis: { title: { text: "step" } }, yaxis: { type: "category" } }];
}

function scatterChart({ values, scores, runs: owners }) {
  const shown = (list) => list.filter((_, index) => isShown(owners[index]));
  const isText = values.some((value) => typeof value === "string");
  const trace = {
    x: shown(isText ? values.map(asText) : values), y: shown(scores), mode: "markers",
    marker: { size: 10, color: shown(owners).map((index) => runs[index].colour) },
    text: shown(owners).map((index) => asText(runs[index].name)), hovertemplate: "%{y:.5g}<br>%{text}<extra></extra>",
  };
  return [[trace], { xaxis: { type: isText ? "category" : spansDecades(values) ? "log" : "linear" } }];
}

async function draw(element) {
  if (upToDate.has(element)) return;
  upToDate.add(element);
  const { metric, quantity, scatter } = element.dataset;
  const [traces, layout] = metric ? lineChart(metric) : quantity ? layerMap(quantity) : scatterChart(scatters[scatter]);
  const axis = { gridcolor: "#eceef1", zeroline: false, automargin: true };
  const isNew = !element.data;
  await Plotly.react(element, traces, {
    ...layout, xaxis: { ...axis, ...layout.xaxis }, yaxis: { ...axis, ...layout.yaxis },
    margin: { l: 44, r: 8, t: 24, b: 36 }, font: { size: 11, color: "#57606a" }, showlegend: false,
    uirevision: control("axis").value,  // keeps the zoom when a run is hidden
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom",  // a finger scrolls the page
  }, { responsive: true, displaylogo: false, modeBarButtons: [["zoom2d", "pan2d", "resetScale2d"]] });
  if (isNew && metric) {
    element.on("plotly_click", ({ points: [point] }) => {
      control("command").textContent = `${runs[point.data.meta].preview} ${point.customdata}`;
    });
  }
}

function redraw() {
  upToDate.clear();
  inView.forEach(draw);
}

const observer = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) isIntersecting ? inView.add(target) : inView.delete(target);
  inView.forEach(draw);
}, { rootMargin: "100px" });
document.querySelectorAll(".chart").forEach((element) => observer.observe(element));
control("all")?.addEventListener("change", ({ target }) => switches.forEach((one) => { one.checked = target.checked; }));
document.addEventListener("change", redraw);
