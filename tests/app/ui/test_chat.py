import io
from urllib.parse import parse_qs, urlsplit
from zipfile import ZipFile

import pandas as pd
import pytest
from playwright.sync_api import expect

from tests.app.server.server_process import start_server
from tests.app.stub_llm_server import THOUGHT
from tests.app.ui.page_actions import click_button, expect_text, send_message, upload_file

MARKUP = "<img src=x onerror=window.ran=1> ${window.ran=1} {{7*7}} **bold**"


def list_turns(page, server):
    """Return the conversation's jobs, newest first."""
    (thread,) = parse_qs(urlsplit(page.url).query)["chat"]
    return server.call("job_list", thread=thread)["jobs"]


def create_zip_upload(table):
    buffer = io.BytesIO()
    with ZipFile(buffer, "w") as archive:
        archive.writestr("site/flights.csv", table.to_csv(index=False))
    return {"name": "my flights.zip", "mimeType": "application/zip", "buffer": buffer.getvalue()}


def test_starter_prompt_leads_to_report(page, server, llm):
    page.goto("/")
    page.get_by_text("Guide me to a report").click()
    page.get_by_label("Accuracy in percent").fill("55")
    expect(page.get_by_role("radio")).to_have_count(0)  # the data has only one label and sensor

    with llm.block_field("is_met"):  # the assessor's answer
        click_button(page, "Continue")
        steps = page.locator("details", has_text="by the agents: conversation, planning")
        expect(steps).to_contain_text("Plan: train a model")
        expect(steps.get_by_text(THOUGHT).first).to_be_hidden()
        steps.locator("summary").click()
    expect(page.locator(".plan")).to_contain_text("label beam, target 55% top-3")
    expect(page.locator(".plan")).to_contain_text("Taken from the data: drone count 1")
    expect(page.locator(".plan")).to_contain_text("(geometric), on GPS")
    expect(steps.get_by_text(THOUGHT).last).to_be_visible()  # still expanded after the redraws
    click_button(page, "Change")
    expect(page.get_by_label("Message", exact=True)).to_be_focused()
    assert not any(
        model["source"].endswith("sample-flights")
        for model in server.call("stored_models")["models"]
    )

    click_button(page, "Approve")
    verdict = page.locator(".verdict")
    expect(verdict.locator("header")).to_have_text("Target met Simulated data")
    result = server.call("job_status", job=list_turns(page, server)[0]["id"])["result"]["result"]
    expect(verdict.locator(".bars")).to_contain_text(f"This model {result['score']:.1%}")
    chart = page.request.get(verdict.locator("img").first.get_attribute("src"))
    assert chart.body().startswith(b"\x89PNG")
    with page.expect_download() as report:
        page.get_by_role("link", name="Download the report").click()
    assert result["headline"] in report.value.path().read_text()

    page.reload()
    click_button(page, "Where does it fail?")
    expect(page.locator(".answer")).to_contain_text("worst")
    send_message(page, "Plot the accuracy by flight")
    expect(page.locator(".answer img")).not_to_have_js_property("naturalWidth", 0)
    send_message(page, "Delete it")
    expect(page.locator(".plan").last).to_contain_text(f'delete(model="{result["model"]}")')
    assert "/runs/" not in page.locator(".exchanges").inner_text()
    click_button(page, "Approve")
    expect(page.locator(".answer").last).to_contain_text("Deleted")
    expect(verdict).to_have_count(1)
    click_button(page, "New conversation")
    expect(verdict).to_have_count(0)
    page.get_by_role("button", name="sample-flights").first.click()
    expect(verdict).to_have_count(1)


def test_chat_escapes_user_text_and_rejects_stale_form(page, server, simulated):
    page.goto("/")
    upload_file(page, {"name": "<b>x.exe", "mimeType": "text/plain", "buffer": b"MZ"})
    expect_text(page, "'<b>x.exe' is not a table, a document or a zip.")
    upload_file(page, {"name": "big.csv", "mimeType": "text/csv", "buffer": b"0" * (5 * 2**20 + 1)})
    expect_text(page, "over the limit of 5 MB")

    table = pd.read_csv(simulated(600), dtype=str)
    upload_file(page, create_zip_upload(table.assign(**{f"beam {MARKUP}": table["beam"]})))
    expect(page.get_by_label("Data to send")).not_to_have_value("")
    send_message(page, f"One drone, GPS only, I need 60% top-3. {MARKUP}")
    expect(page.locator(".user-message")).to_contain_text(MARKUP)
    expect(page.locator(".user-message")).to_contain_text('The data is in "my_flights-')
    expect(page.locator("form.card")).to_be_visible()
    assert page.locator(".panel img[src=x], .panel strong").count() == 0
    assert page.evaluate("window.ran") is None

    thread = list_turns(page, server)[0]["thread"]
    server.call("ask", thread=thread, text='{"accuracy": 0.5}', until="task")  # another window
    click_button(page, "Continue")
    expect_text(page, "The conversation has moved on")
    expect(page.locator(".user-message").last).to_have_text("Target 50% accuracy.")
    assert len(list_turns(page, server)) == 2


def test_cancelled_turn_can_be_retried(page, server, llm):
    page.goto("/")
    with llm.block_field("language"):
        send_message(page, "Predict beams for two drones")
        expect_text(page, "Reading your message")
        send_message(page, "Hello?")
        expect_text(page, "still working on your last message")
        expect(page.get_by_label("Message", exact=True)).to_have_value("Hello?")
        click_button(page, "Cancel")
        expect_text(page, "Cancelled.")
        assert [job["state"] for job in list_turns(page, server)] == ["cancelled"]
    click_button(page, "Try again")
    expect_text(page, "Which data?")


@pytest.mark.full
def test_plan_survives_restart_and_training_can_be_cancelled(page, llm, tmp_path):
    (root := tmp_path / "root").mkdir()
    with start_server(root, tmp_path / "home", llm_url=llm.url) as first:
        page.goto(first.url)
        page.get_by_text("Is GPS alone good enough?").click()
        expect_text(page, "Run this plan?")
        query = urlsplit(page.url).query
    with start_server(root, tmp_path / "home", llm_url=llm.url) as second:
        page.goto(f"{second.url}/?{query}")
        click_button(page, "Approve")
        expect(page.locator("progress[value]")).to_be_visible()
        click_button(page, "Cancel")
        expect_text(page, "Cancelled.")
        assert second.call("stored_models")["models"] == []
        click_button(page, "Try again")
        expect_text(page, "Download the report")
