import shutil
from dataclasses import replace

import pytest
from playwright.sync_api import expect

from boresight.models.store import ModelStore
from tests.app.ui.page_actions import click_button, expect_text, select_option, upload_file
from tests.synthetic_logs import make_flight, write_logs


def save_model_copy(model, name):
    ModelStore().save(replace(model, card=model.card.model_copy()), name)


def test_library_inspects_data_and_compares_and_rolls_back_models(
    page, server, in_its_workspace, gps_model, simulated, new_flights
):
    shutil.copy(simulated(seed=1), server.root / "june.csv")
    for name in ("north", "south", "south"):
        save_model_copy(gps_model, name)
    page.goto("/?tab=models")
    select_option(page, "Data", "june.csv")
    click_button(page, "Inspect")
    expect(page.locator(".figures:visible")).to_contain_text("1,200")

    select_option(page, "Models", "south")
    page.once("dialog", lambda dialog: dialog.dismiss())
    click_button(page, "Roll back")
    expect(page.locator("tr", has_text="south")).to_contain_text("Version 2")
    page.once("dialog", lambda dialog: dialog.accept())
    click_button(page, "Roll back")
    expect_text(page, "south is back at version 1.")
    expect(page.locator("tr", has_text="south")).to_contain_text("Version 1")
    expect(page.get_by_text("has no earlier version")).to_have_count(0)

    select_option(page, "Models", "north")
    for _ in range(2):  # the second click is handled while the first one's jobs run
        with page.expect_response("**/queue/join*"):
            click_button(page, "Compare")
        expect_text(page, "Comparing the models")
    top3 = gps_model.evaluate(new_flights).scores.top3
    expect(page.locator(".bars:visible")).to_contain_text(f"north {top3:.1%} south {top3:.1%}")
    expect_text(page, "There is no clear difference between north and south.")
    jobs = server.call("job_list", tool="compare")["jobs"]
    assert [job["arguments"]["models"] for job in jobs] == [["north", "south"]]


def test_tab_clicked_during_load_stays_selected(page):
    pending = []
    page.route("**/queue/join*", lambda route: pending.append(route))
    page.goto("/?tab=evaluation")
    page.get_by_role("tab", name="Data and models").click()
    expect(page.get_by_role("button", name="Inspect")).to_be_visible()
    page.unroute("**/queue/join*")  # releases the pending requests
    expect_text(page, "Stored models")
    expect(page.get_by_role("tab", selected=True)).to_have_text("Data and models")
    assert pending and page.url.endswith("?tab=models")


def test_column_mapping_resolves_unknown_columns(page, server, simulated, edited):
    names = {"lat": "Breite (Grad)", "lon": "Laenge", "beam": "Bester"}
    table = edited(simulated(600), lambda frame: frame[[*names]].rename(columns=names))
    shutil.copy(table, server.root / "german.csv")
    page.goto("/?tab=models")
    select_option(page, "Data", "german.csv")
    click_button(page, "Inspect")
    problem = page.locator(".note.bad:visible")
    expect(problem).to_contain_text('Use "How to read it"')
    expect(problem).not_to_contain_text("--")
    click_button(page, "How to read it")
    for header, role in zip(names.values(), ("lat", "lon", "label"), strict=True):
        page.get_by_label(header, exact=True).select_option(role)
    page.get_by_label("beams", exact=True).fill("70")
    click_button(page, "Apply")
    expect_text(page, "How to read it (4 set)")
    click_button(page, "Inspect")
    expect(page.locator(".figures:visible")).to_contain_text("Beams70")


def test_upload_joins_several_files(page, tmp_path):
    page.goto("/?tab=models")
    expect_text(page, "Stored models")
    upload_file(page, write_logs(tmp_path, make_flight(300)))
    expect_text(page, "Uploaded, and chosen.")
    click_button(page, "Inspect")
    expect(page.locator(".card:visible", has_text="Sensors")).to_contain_text("GPS, Past sweeps")


@pytest.mark.full
def test_adapt_button_updates_model_for_rotated_array(
    page, server, in_its_workspace, gps_model, simulated
):
    shutil.copy(simulated(900, 3, ["array:turned:0:900"]), server.root / "turned.csv")
    save_model_copy(gps_model, "mast")
    page.goto("/?tab=models")
    select_option(page, "Data", "turned.csv")
    select_option(page, "Models", "mast")
    page.get_by_role("button", name="Adapt to this data").dblclick(delay=300)
    expect_text(page, "mast was updated to version 2")
    expect(page.locator("tr", has_text="mast")).to_contain_text("Version 2")
    assert len(server.call("job_list", tool="adapt")["jobs"]) == 1


@pytest.mark.full
def test_question_set_chart_survives_reload(page):
    page.goto("/?tab=evaluation")
    click_button(page, "Run")
    expect_text(page, "The agents' question sets")
    page.reload()
    expect(page.get_by_alt_text("The chart task.png")).to_have_js_property("naturalWidth", 784)
    main_row = page.locator(".evidence tr", has_text="fixed rule")
    expect(main_row).to_contain_text("28")
    expect(main_row).not_to_contain_text("\N{EN DASH}")
    select_option(page, "What to measure", "planning")
    expect(main_row).to_have_count(0)
    select_option(page, "What to measure", "understanding requests")
    expect(main_row).to_be_visible()
