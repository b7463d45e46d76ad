// Upload files, and follow the jobs that they start.

import { $, ask, element } from "./shared.js";

const SHOWN = 5;
const POLL = 500;
const items = new Map();
let whenDone, timer;

const isOpen = (job) => ["queued", "running"].includes(job.status);
const count = (number) => number.toLocaleString("en");

export function watchJobs(listener) {
  whenDone = listener;
  poll();
}

async function poll() {
  let again = true; // a server that is restarting will resume its jobs
  try {
    const { data } = await ask("v1/jobs");
    data.filter((job, place) => isOpen(job) || items.has(job.id) || place >= data.length - SHOWN).forEach(show);
    again = data.some(isOpen);
  } catch (error) {
    console.warn(error);
  }
  clearTimeout(timer);
  if (again) timer = setTimeout(poll, POLL);
}

// An item is made once and then updated, so that its button keeps the focus.
function show(job) {
  if (!items.has(job.id)) items.set(job.id, newItem(job));
  const item = items.get(job.id);
  if (item.state.textContent !== describe(job)) item.state.textContent = describe(job);
  item.problem.textContent = job.error ?? "";
  item.bar.hidden = !isOpen(job);
  item.cancel.hidden = !isOpen(job) || (job.append && job.stage === "indexing");
  if (job.stage === "keys") item.bar.value = job.rows_done / job.rows;
  else item.bar.removeAttribute("value");
  if (item.wasOpen && job.status === "done") whenDone(job);
  item.wasOpen = isOpen(job);
}

function newItem(job) {
  const more = job.files.length > 3 ? ` and ${job.files.length - 3} more` : "";
  const title = element("span", {}, `${job.files.slice(0, 3).join(", ")}${more} → `, element("b", {}, job.store));
  const parts = {
    state: element("span", { className: "note", role: "status" }),
    bar: element("progress", { ariaLabel: "Progress" }),
    cancel: element("button", { onclick: () => act(`v1/jobs/${job.id}/cancel`, {}) }, "Cancel"),
    problem: element("p", { className: "error" }),
  };
  $("jobs").prepend(element("li", {}, title, ...Object.values(parts)));
  return parts;
}

function describe(job) {
  if (job.stage === "keys") return `Computing keys: ${count(job.rows_done)} of ${count(job.rows)}`;
  if (job.stage === "indexing") return "Indexing and tuning";
  if (job.status === "done") return `Live: ${count(job.rows ?? 0)} rows`;
  return { queued: "Waiting", running: "Reading the files", failed: "Failed", cancelled: "Cancelled" }[job.status];
}

async function act(path, body) {
  const problem = $("add").querySelector(".error");
  problem.textContent = "";
  try {
    show(await ask(path, body));
    poll();
  } catch (error) {
    problem.textContent = error.message;
  }
}

function upload(files) {
  const form = new FormData();
  form.append("store", $("target").value);
  if (!$("model-label").hidden) form.append("model", $("model").value);
  for (const file of files) form.append("files", file);
  if (files.length) act("v1/jobs", form);
}

$("files").addEventListener("change", () => {
  upload([...$("files").files]);
  $("files").value = "";
});
for (const name of ["dragover", "dragleave", "drop"]) {
  $("drop").addEventListener(name, (event) => {
    event.preventDefault();
    $("drop").classList.toggle("over", name === "dragover");
    if (name === "drop") upload([...event.dataTransfer.files]);
  });
}
