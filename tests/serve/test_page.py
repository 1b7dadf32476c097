"""The studio, in Chromium."""

import base64
import io

from PIL import Image
from playwright.sync_api import expect

from benchmarks.servers import read_video

HOSTILE = "<img src=x onerror=alert(1)> & <b>bold</b>"
DROP = """([target, data]) => {
  const [dataTransfer, bytes] = [new DataTransfer(), Uint8Array.from(atob(data), (c) => c.charCodeAt(0))];
  dataTransfer.items.add(new File([bytes], "pink.png", { type: "image/png" }));
  document.querySelector(target).dispatchEvent(new DragEvent("drop", { dataTransfer, bubbles: true }));
}"""
PLAYING = "(count) => [...document.querySelectorAll('dialog video')].filter((v) => v.played.length).length === count"


def test_a_session_from_prompt_to_comparison(start, page):
    api, asked = start(), []
    page.on("request", lambda request: asked.append(request.url))
    page.goto(api.url)
    done, field = page.locator('.card[data-status="completed"]'), lambda name: page.get_by_label(name, exact=True)
    expect(page.get_by_text("Your videos will appear here")).to_be_visible()

    # By keyboard alone, with a mistake on the way.
    page.keyboard.type(HOSTILE)
    while page.evaluate("document.activeElement.name") != "width":
        page.keyboard.press("Tab")
    page.keyboard.type("50\n")
    expect(page.locator('[data-field="width"] .error')).to_contain_text("48 or 64")
    expect(field("Width")).to_be_focused()
    for key in ("Control+a", "6", "4", "Tab", "Tab", "Tab", "7", "Tab", "ArrowRight", "Control+Enter"):
        page.keyboard.press(key)
    expect(done).to_have_count(2)
    expect(page.locator(".error")).to_have_count(0)
    expect(done.locator(".prompt")).to_have_text([HOSTILE] * 2)
    expect(done.locator(".facts")).to_contain_text(["Seed 8 · 64 × 32", "Seed 7 · 64 × 32"])  # noqa: RUF001

    # Playing, with sound, and downloading.
    done.first.locator(".screen").press("Enter")
    page.wait_for_function(PLAYING, arg=1)
    assert page.locator("dialog video").evaluate("(v) => !v.muted && v.webkitAudioDecodedByteCount > 0")
    with page.expect_download() as download:
        page.locator("dialog").get_by_role("link", name="Download").click()
    assert download.value.suggested_filename == "img-src-x-onerror-alert-1-b-bold-8.mp4"
    assert read_video(download.value.path().read_bytes())[1]["seed"] == 8

    # Extending.
    page.get_by_role("button", name="Extend", exact=True).click()
    field("1").check()
    page.get_by_role("button", name="Generate").click()
    expect(done).to_have_count(3)
    expect(done.first.locator(".badge")).to_contain_text("1.1 s")

    # A dropped picture, which comes back with the other settings.
    page.get_by_role("button", name="Reset").click()
    Image.new("RGB", (48, 32), "pink").save(file := io.BytesIO(), "PNG")
    page.evaluate(DROP, ["#prompt", base64.b64encode(file.getvalue()).decode()])
    expect(page.locator('[data-field="image"] li')).to_contain_text("pink.png")
    field("Seed").fill(str(2**64 - 1))
    page.get_by_role("button", name="Generate").click()
    expect(done).to_have_count(4)
    page.reload()
    done.first.get_by_role("button", name="Reuse").click()
    expect(page.locator('[data-field="image"] li')).to_contain_text("image-1.png")
    expect(field("Seed")).to_have_value(str(2**64 - 1))
    expect(field("Prompt")).to_have_value(HOSTILE)

    # Comparing.
    done.nth(2).get_by_role("button", name="Compare").click()
    done.nth(3).locator(".screen").click()
    page.wait_for_function(PLAYING, arg=2)
    expect(page.locator(".differs dd")).to_have_text(["8", "7"])
    page.keyboard.press("Escape")

    # Another client's jobs appear too: one that fails, and one that is watched and cancelled.
    api.submit(mishap="memory")
    expect(page.locator(".failed")).to_contain_text("out of memory")
    id = api.submit(num_inference_steps=1000, pause=0.2)
    expect(page.locator(f"#{id} .preview")).to_be_visible()
    expect(page.locator(f"#{id} .status")).to_contain_text("min left")
    page.get_by_role("button", name="Cancel").click()
    expect(page.locator(f"#{id}")).to_have_count(0)
    assert api.http.get(f"/v1/videos/{id}").status_code == 404
    assert all(url.removeprefix("blob:").startswith((api.url, "data:")) for url in asked)

    # The gallery outlives the server, and a key is asked for once.
    page.goto(start(worker=False, api_key="correct-horse").url)
    for key, found in (("wrong", page.get_by_text("not this server's key")), ("correct-horse", done.first)):
        page.get_by_label("API key").fill(key)
        page.keyboard.press("Enter")
        expect(found).to_be_visible()
    expect(done).to_have_count(4)
    page.wait_for_function("() => document.querySelector('.screen img').naturalWidth === 48")


def test_it_fits_a_phone_follows_the_theme_and_pages_on(start, page):
    api = start(worker=False)
    for number in range(26):
        api.submit(prompt=f"{number}" + 200 * "w")
    page.set_viewport_size({"width": 340, "height": 700})
    page.goto(api.url)
    expect(page.get_by_text("Waiting for a worker")).to_be_visible()
    expect(page.locator(".card")).to_have_count(24)
    page.get_by_text("More settings").click()
    assert page.evaluate("document.documentElement.scrollWidth") == 340
    page.locator(".card").last.scroll_into_view_if_needed()
    expect(page.locator(".card")).to_have_count(26)

    def is_dark():
        return page.evaluate("parseInt(getComputedStyle(document.body).backgroundColor.slice(4)) < 50")

    assert not is_dark()
    page.emulate_media(color_scheme="dark")
    assert is_dark()
    page.get_by_label("Switch between light and dark").click()
    assert not is_dark()
