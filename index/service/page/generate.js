// Stream two completions of one prompt side by side, and mark the text that came from the store.

import { $, call, element, onSubmit, retrieval, runner } from "./shared.js";

const generating = runner($("write"));

async function* chunks(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const events = (unread + part.value).split("\n\n");
    unread = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk.choices[0];
    }
  }
}

async function stream(output, request, signal) {
  const continues = $("source-label").hidden;
  output.replaceChildren(element("span", { className: "given" }, continues ? request.prompt : ""));
  const documents = new Set();
  let offset = 0;
  for await (const { text, citations } of chunks(await call("v1/completions", request, signal))) {
    const letters = [...text]; // citations count code points
    let done = 0;
    for (const { document, start, end } of citations) {
      const cited = element("mark", { title: document }, letters.slice(start - offset, end - offset).join(""));
      output.append(letters.slice(done, start - offset).join(""), cited);
      done = end - offset;
      $("sources").textContent = `Marked text is from ${[...documents.add(document)].join(", ")}`;
    }
    output.append(letters.slice(done).join(""));
    offset += letters.length;
  }
}

onSubmit($("generate-form"), () =>
  generating(async (signal) => {
    const request = { ...retrieval(), prompt: $("prompt").value, max_tokens: Number($("max-tokens").value), stream: true };
    $("outputs").hidden = $("stop").disabled = false;
    $("sources").textContent = "";
    try {
      await Promise.all([stream($("without"), { ...request, knn_weight: 0 }, signal), stream($("with"), request, signal)]);
    } finally {
      if (!signal.aborted) $("stop").disabled = true;
    }
  }),
);
$("stop").addEventListener("click", () => {
  generating(async () => {});
  $("generate").focus();
  $("stop").disabled = true;
});
