// What every part of the page uses: the API, the chosen store, and building elements.

export const $ = (id) => document.getElementById(id);

// Strings become text nodes, so nothing from a corpus or a user is ever parsed as markup.
export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export async function call(path, body, signal) {
  const token = sessionStorage.getItem("token");
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  if (body && !(body instanceof FormData)) {
    headers["Content-Type"] = "application/json";
    body = JSON.stringify(body);
  }
  const response = await fetch(path, { method: body ? "POST" : "GET", headers, body, signal });
  if (response.status === 401) $("login").hidden = false;
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

export const ask = async (...request) => (await call(...request)).json();

// The store and mixing that the user has chosen, as fields of a request.
export function retrieval() {
  const number = (id) => ($(id).value === "" ? null : Number($(id).value));
  return {
    model: $("store").value || null,
    k: number("k"),
    knn_temperature: number("knn-temperature"),
    knn_weight: number("knn-weight"),
  };
}

// Runs one action at a time in a section: a new one aborts the last, and errors show in the section.
export function runner(section) {
  let latest;
  return async (action) => {
    latest?.abort();
    const own = (latest = new AbortController());
    const problem = section.querySelector(":scope > .error");
    problem.textContent = "";
    section.ariaBusy = "true";
    try {
      await action(own.signal);
    } catch (error) {
      if (!own.signal.aborted) problem.textContent = error.message;
    }
    if (own === latest) section.ariaBusy = "false";
  };
}

// A form is sent by its button, or by Ctrl+Enter in its text.
export function onSubmit(form, action) {
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
  form.addEventListener("keydown", (event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
  });
}
