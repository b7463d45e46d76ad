// The list of stores, and the token.

import "./generate.js";
import { watchJobs } from "./jobs.js";
import { rescore } from "./score.js";
import { $, ask, onSubmit } from "./shared.js";

let listing = { data: [] };

async function loadStores(wanted) {
  listing = await ask("v1/models");
  const names = listing.data.map((store) => store.id);
  const chosen = [wanted, $("store").value, names[0]].find((name) => names.includes(name));
  $("store").replaceChildren(...names.map((name) => new Option(name, name, false, name === chosen)));
  $("store-names").replaceChildren(...names.map((name) => new Option(name)));
  $("model").replaceChildren(...listing.new_store_models.map((name) => new Option(name)));
  $("add").hidden = !listing.uploads;
  $("target").readOnly = !listing.new_store_models.length;
  showStore();
}

function showStore() {
  const store = listing.data.find(({ id }) => id === $("store").value);
  $("about").textContent = store
    ? `${store.rows.toLocaleString("en")} rows from ${store.base_model}`
    : "There is no store yet. Add documents below to build one.";
  $("source-label").hidden = !store?.encoder_decoder;
  $("target").value = store?.id ?? "documents";
  showTarget();
  rescore();
}

function showTarget() {
  $("model-label").hidden = listing.data.some(({ id }) => id === $("target").value);
}

async function start() {
  try {
    await loadStores();
    $("login").hidden = true;
    $("problem").textContent = "";
    watchJobs((job) => loadStores(job.store));
  } catch (error) {
    const asking = !$("login").hidden;
    if (asking) $("token").focus();
    if (!asking) $("problem").textContent = error.message;
    else if (sessionStorage.getItem("token")) $("problem").textContent = "That token is wrong.";
  }
}

$("store").addEventListener("change", showStore);
$("target").addEventListener("input", showTarget);
onSubmit($("login"), () => {
  sessionStorage.setItem("token", $("token").value.trim());
  start();
});
start();
