import math
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.index.service.running import MARKUP, PATIENCE, TOKEN

expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def page(browser, server):
    """The page on a phone, past its token. It must raise no error, and load nothing from elsewhere."""
    page, problems = browser.new_page(viewport={"width": 360, "height": 740}), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("request", lambda request: request.url.startswith(server.url) or problems.append(request.url))
    page.goto(server.url)
    expect(page.locator("#token")).to_be_focused()
    page.keyboard.type(f"{TOKEN}\n")
    expect(page.locator("#login")).to_be_hidden()
    yield page
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.close()
    assert not problems


def test_tokens_are_coloured_and_explained_by_keyboard(page, server, documents):
    text = documents[0][:60] + " Zq"
    _, *tokens = server.post("score", model="gpt2", text=text)["tokens"]
    page.select_option("#store", "gpt2")
    page.fill("#text", text)
    options = page.get_by_role("listbox", name="Tokens").get_by_role("option")

    expect(options).to_have_text([token["token"] for token in tokens])
    helped = [token["knn_log_prob"] >= token["base_log_prob"] for token in tokens]
    assert options.evaluate_all("all => all.map(one => one.className == 'helped')") == helped
    assert len(set(options.evaluate_all("all => all.map(one => getComputedStyle(one).backgroundColor)"))) > 2

    for key in ["Tab", "Tab", "Tab", "Home", *["ArrowRight"] * 5]:
        page.keyboard.press(key)
    expect(options.nth(5)).to_be_focused()
    expect(page.locator("#why")).to_have_attribute("aria-busy", "false")
    expect(page.locator("tr.actual th")).to_have_text(tokens[5]["token"].replace(" ", "·"))
    expect(page.locator("tr.actual td").last).to_have_text(f"{math.exp(tokens[5]['knn_log_prob']):.1%}")
    expect(page.locator(".passage").first).to_contain_text("gpt2.jsonl:1 ")


def test_corpus_text_shows_as_text(page):
    page.select_option("#store", "markup")
    page.fill("#text", f"the cat {MARKUP}")
    page.locator("#tokens [role=option]").nth(20).click()
    page.get_by_text("Mixing").click()
    page.fill("#k", "1")
    page.fill("#knn-weight", "1")
    page.fill("#prompt", "the cat")
    page.keyboard.press("Control+Enter")

    expect(page.locator("#tokens")).to_contain_text(MARKUP)
    expect(page.locator("#passages")).to_contain_text("<img src=x onerror=alert")
    expect(page.locator("#with")).to_contain_text("<img src=x onerror=alert")
    expect(page.locator("main img, main script")).to_have_count(0)


def test_a_dropped_file_becomes_a_store_that_generation_cites(page, server, tiny_model):
    page.fill("#target", "dropped")
    page.select_option("#model", tiny_model())
    files = page.evaluate_handle("""() => {
        const transfer = new DataTransfer();
        transfer.items.add(new File(["The bell of Orrowmere weighs nineteen tons."], "<b>bell.txt"));
        return transfer;
    }""")
    page.dispatch_event("#drop", "drop", {"dataTransfer": files})
    job = page.locator("#jobs li").first
    expect(job.get_by_role("progressbar")).to_be_visible()
    expect(job).to_contain_text("Live")
    expect(page.locator("#store")).to_have_value("dropped")

    prompt = "The bell of Orrowmere weighs"
    page.fill("#prompt", prompt)
    page.fill("#max-tokens", "8")
    page.get_by_role("button", name="Generate").click()

    alone = server.text(model="dropped", prompt=prompt, max_tokens=8, knn_weight=0)
    expect(page.locator("#sources")).to_have_text("Marked text is from <b>bell.txt")
    expect(page.locator("#stop")).to_be_disabled()
    expect(page.locator("#with")).to_contain_text("weighs ninet")
    assert page.locator("#without").text_content() == prompt + alone


def test_refusals_are_shown(page):
    page.select_option("#store", "gpt2")
    page.fill("#prompt", "the cat")
    page.fill("#max-tokens", "5000")
    page.get_by_role("button", name="Generate").click()
    page.fill("#target", "../up")
    page.set_input_files("#files", {"name": "a.txt", "mimeType": "text/plain", "buffer": b"a cat"})

    expect(page.locator("#write > .error")).to_contain_text("leaves the model room")
    expect(page.locator("#add > .error")).to_contain_text("cannot name a store")
