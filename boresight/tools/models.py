"""Tools that train, run, evaluate, adapt, list, roll back and delete stored models.

A result's `str` is a few plain sentences for an LLM; `format_details` adds tables for a terminal.
"""

from datetime import datetime
from pathlib import Path
from typing import Annotated, Self, cast, get_args

from pydantic import BaseModel, Field

from boresight.data.formatting import format_count, join_names
from boresight.data.readers.sheet import WORKBOOK_SUFFIXES
from boresight.data.readers.table import read_recording
from boresight.data.recording import Recording, Sensor
from boresight.errors import BoresightError
from boresight.models.adaptation import adapt_model
from boresight.models.beam_model import BeamModel
from boresight.models.blockage.card import BlockageEvaluation, EnwarEvaluation
from boresight.models.card import Latency, ModelCard, Ratings
from boresight.models.config import TargetedConfig, format_sensor_set
from boresight.models.evaluation.scores import Evaluation, Interval, format_score_table
from boresight.models.model import TrainedModel
from boresight.models.replacement import ModelIdentity
from boresight.models.store import ModelStore
from boresight.models.training.pipeline import fit_model
from boresight.tools.analysis.wording import describe_scores, format_source
from boresight.tools.base import Arguments, tool
from boresight.tools.data import DataArguments
from boresight.tools.outputs import (
    create_run_directory,
    require_writable,
    write_result_text,
    write_table,
)

AnyEvaluation = EnwarEvaluation | Evaluation | BlockageEvaluation
ReplaceFlag = Annotated[
    bool, Field(description="Allow the name to pass to another site, codebook or kind of model.")
]
SensorSubset = Annotated[
    tuple[Sensor, ...], Field(description="Fewer sensors than the model can use.")
]


class TrainArguments(DataArguments, TargetedConfig):
    name: str = Field(description="An existing model of this name becomes its earlier version.")
    replace: ReplaceFlag = False


def _map_blockage_label[Source: DataArguments](arguments: Source) -> Source:
    """Return `arguments` with `label` as the blockage column instead of the best-beam column."""
    if arguments.label is None:
        return arguments
    columns = arguments.columns | {"blocked": arguments.label}
    return arguments.model_copy(update={"label": None, "columns": columns})


class TrainResult(BaseModel):
    model: str
    version: int
    family: str
    inputs: tuple[Sensor, ...]
    candidates: dict[str, float] = Field({}, description="Validation log loss; the lowest won.")
    validation: AnyEvaluation
    ratings: Ratings | None = Field(None, description="Of an Enwar bundle.")
    latency: Latency
    training_s: float

    def __str__(self) -> str:
        selection = (
            f", the best of {', '.join(self.candidates)}" if len(self.candidates) > 1 else ""
        )
        return (
            f'Stored "{self.model}", version {self.version}: {self.family}{selection}. '
            f"It {describe_scores(self.validation)}"
        )

    def format_details(self) -> str:
        return (
            f"{self.validation}\nIt trained in {self.training_s:.0f} s, and a step takes "
            f"{self.latency.p50_ms:.3g} ms."
        )


def train_and_store(
    recording: Recording, config: TargetedConfig, name: str, replace: bool
) -> TrainedModel:
    """Train and store a model. A `name` that the store would refuse fails before training."""
    store = ModelStore()
    store.require_writable(name)
    if not replace and name in store.list_names():
        store.require_same_identity(name, ModelIdentity.from_config(config, recording))
    model = fit_model(recording, config)
    store.save(model, name, replace=replace)
    return model


@tool(name="train", changes_state=True)
def train_model(arguments: TrainArguments) -> TrainResult:
    """Train a new model on data and store it. Its scores are cross-validated by flight."""
    source = _map_blockage_label(arguments) if arguments.target == "blockage" else arguments
    model = train_and_store(source.load_recording(), arguments, arguments.name, arguments.replace)
    fields = dict(model.card.spec) | dict(model.card) | {"validation": model.get_validation()}
    return TrainResult(**fields, model=model.card.name)


class CardDataArguments(DataArguments):
    def load_for_card(self, card: ModelCard) -> Recording:
        """Read `data`, by default with the column names that `card` was trained on."""
        options = _map_blockage_label(self) if card.spec.target == "blockage" else self
        return read_recording(self.data, options, default_columns=card.columns)


class OptionalDataArguments(CardDataArguments):
    data: str | list[str] | None = Field(  # type: ignore[assignment]
        None, description="Default: the model's own held-out flights."
    )


class ModelArguments(CardDataArguments):
    model: str = Field(description="A stored model's name.")

    def load_model_and_data(self) -> tuple[BeamModel, Recording]:
        """Return the beam model, and the recording read with that model's column names."""
        model = ModelStore().load(self.model).get_part(BeamModel)
        return model, self.load_for_card(model.card)


class PredictArguments(ModelArguments):
    inputs: SensorSubset = ()
    out: Path | None = Field(None, description="The CSV to write; default: in the workspace.")


class PredictResult(BaseModel):
    predictions: Path
    rows: int
    windows: int
    warnings: list[str]
    artifacts: list[Path]

    def __str__(self) -> str:
        summary = (
            f"Wrote {self.rows:,} rows for {self.windows:,} windows to {self.predictions.name}."
        )
        return " ".join([summary, *self.warnings[:1]])

    def format_details(self) -> str:
        return "\n".join(self.warnings[1:])


@tool(name="predict", changes_state=True)
def write_predictions(arguments: PredictArguments) -> PredictResult:
    """Write a model's predicted beams, or chances of a blockage, for data to a CSV file."""
    if arguments.out and arguments.out.suffix.lower() in (*WORKBOOK_SUFFIXES, ".parquet"):
        raise BoresightError("bad_output", "Predictions are CSV.", "Name a .csv file.", "out")
    if arguments.out:
        require_writable(arguments.out, arguments.data, "out")
    model = ModelStore().load_cached(arguments.model)
    forecast = model.forecast(arguments.load_for_card(model.card), arguments.inputs)
    table = forecast.to_dataframe()
    path = write_table(arguments.out or create_run_directory() / "predictions.csv", table)
    return PredictResult(
        predictions=path,
        artifacts=[path],
        rows=len(table),
        windows=len(forecast.windows),
        warnings=list(forecast.warnings),
    )


class EvaluateArguments(OptionalDataArguments):
    model: str
    inputs: SensorSubset = ()
    report: Path | None = Field(None, description="Also write an HTML report here.")


class NamedEvaluation(BaseModel):
    """A mixin that gives an evaluation its model's name and a short text."""

    model: str
    artifacts: list[Path]

    def __str__(self) -> str:
        return f"{self.model} {describe_scores(cast(AnyEvaluation, self))}"

    def format_details(self) -> str:
        return super().__str__()


class NamedBeamEvaluation(NamedEvaluation, Evaluation):
    pass


class NamedEnwarEvaluation(NamedEvaluation, EnwarEvaluation):
    pass


class NamedBlockageEvaluation(NamedEvaluation, BlockageEvaluation):
    pass


AnyNamedEvaluation = NamedEnwarEvaluation | NamedBeamEvaluation | NamedBlockageEvaluation


def _name_evaluation(
    evaluation: BaseModel | None, model: str, artifacts: list[Path]
) -> AnyNamedEvaluation:
    assert evaluation is not None
    named_type = next(
        item for item in get_args(AnyNamedEvaluation) if type(evaluation) in item.__bases__
    )
    return cast(
        AnyNamedEvaluation, named_type(**dict(evaluation), model=model, artifacts=artifacts)
    )


@tool(name="evaluate", changes_state=True)
def evaluate_model(arguments: EvaluateArguments) -> AnyNamedEvaluation:
    """Score a model's accuracy beside the baselines, on flights that its weights never saw."""
    store = ModelStore()
    if not arguments.data:
        for field in ("report", "inputs"):
            if getattr(arguments, field):
                message, fix = (
                    f"--{field} needs data.",
                    "Name the data, or use the summary command.",
                )
                raise BoresightError("bad_argument", message, fix, "data")
        card = store.read_card(arguments.model)
        is_bundle = card.kind == "bundle"  # its blockage scores are in another card
        validation = store.load_cached(card.name).get_validation() if is_bundle else card.validation
        return _name_evaluation(validation, card.name, [])
    if arguments.report:
        require_writable(arguments.report, arguments.data, "report")
    model, artifacts = store.load_cached(arguments.model), []
    if arguments.report and model.card.spec.target == "blockage":
        message = f'The report is about beams, and model "{arguments.model}" predicts blockage.'
        raise BoresightError("wrong_model", message, "Leave --report out, or use --json.", "report")
    recording = arguments.load_for_card(model.card)
    result = model.run_evaluation(recording, arguments.inputs)
    if arguments.report:
        from boresight.tools.report.page import render_report

        page = render_report(model.card.require_beams(), recording, result, None)
        artifacts.append(write_result_text(arguments.report, page, "report"))
    return _name_evaluation(result.evaluation, arguments.model, artifacts)


class AdaptArguments(ModelArguments):
    dry_run: bool = Field(False, description="Compare, but replace nothing.")
    force: bool = Field(False, description="Replace it anyway, as after a known change.")
    replace: ReplaceFlag = False


class AdaptResult(BaseModel):
    model: str
    version: int = Field(description="The version now in use.")
    drifted: bool = Field(description="The old model did worse than chance explains.")
    better: bool
    replaced: bool
    method: str
    old: Evaluation
    new: Evaluation
    log_loss_gain: float
    log_loss_gain_interval: Interval | None

    def __str__(self) -> str:
        outcome = f"stays at version {self.version}: "
        if self.replaced:
            outcome = f"was adapted, and version {self.version} is now in use"
        elif not self.drifted:
            outcome += "a GPS bias of these few flights could explain its errors"
        elif self.better:
            outcome += "the adapted model is better, but this was a dry run"
        else:
            outcome += "the adapted model is not clearly better"
        return (
            f"{self.model} {outcome}. On the new flights, top-3 accuracy is "
            f"{self.new.scores.top3:.1%} adapted, against {self.old.scores.top3:.1%} before."
        )

    def format_details(self) -> str:
        table = format_score_table({"old": self.old.scores, self.method: self.new.scores})
        lines = [table, self.new.conditions, *self.new.warnings]
        if self.replaced:
            lines.append(f"`boresight rollback --model {self.model}` undoes the replacement.")
        elif not self.drifted:
            lines.append("If you know that the site has changed, pass --force.")
        return "\n".join(lines)


@tool(name="adapt", changes_state=True)
def adapt_stored_model(arguments: AdaptArguments) -> AdaptResult:
    """Adapt a model to a moved or turned array, from a few new sweeps; replace it if better."""
    old, recording = arguments.load_model_and_data()
    store, card = ModelStore(), old.card
    if not (arguments.replace or arguments.dry_run) and card.site.is_other_site(recording):
        store.require_same_identity(card.name, ModelIdentity.from_config(card.spec, recording))
    adaptation = adapt_model(old, recording)
    is_better = adaptation.is_better and not adaptation.model.card.describe_baseline_failure()
    replaced = (is_better or arguments.force) and not arguments.dry_run
    if replaced:
        card = store.save(
            adaptation.model, card.name, replace=arguments.replace, expected_version=card.version
        ).require_beams()
    return AdaptResult(
        model=card.name,
        version=card.version,
        drifted=adaptation.has_drifted,
        better=is_better,
        replaced=replaced,
        method=adaptation.method,
        old=adaptation.old,
        new=adaptation.new,
        log_loss_gain=adaptation.gain,
        log_loss_gain_interval=adaptation.gain_interval,
    )


class StoredModel(BaseModel):
    name: str
    version: int
    created: datetime
    family: str
    inputs: tuple[Sensor, ...]
    layers: int
    heads: int
    source: str
    simulated: bool
    validation_top_k: dict[str, list[float]] = Field(description="By sensors: top-1, top-2, ...")
    validation_f1: dict[str, float] = Field({}, description="By sensors: blockage, a step ahead.")
    latency: Latency

    @classmethod
    def from_card(cls, card: ModelCard) -> Self:
        top_k, f1 = card.get_validation_top_k(), card.get_validation_f1()
        return cls(**(dict(card.spec) | dict(card)), validation_top_k=top_k, validation_f1=f1)

    def __str__(self) -> str:
        scores, all_sensors = [], format_sensor_set(self.inputs)
        if top_k := self.validation_top_k.get(all_sensors):
            scores += [f"top-1 {top_k[0]:.1%}", f"top-3 {top_k[:3][-1]:.1%}"]
        if all_sensors in self.validation_f1:
            scores.append(f"blockage F1 {self.validation_f1[all_sensors]:.1%}")
        return (
            f"{self.name}, version {self.version}: {self.family} on {join_names(self.inputs)}, "
            f"from {'simulated ' * self.simulated}{format_source(self.source)}; "
            f"validation {', '.join(scores)}"
        )


class StoredModelList(BaseModel):
    models: list[StoredModel]
    unreadable: list[str]

    def __str__(self) -> str:
        if not (count := len(self.models) + len(self.unreadable)):
            return "No model is stored yet."
        heading = f"{format_count(count, 'model')} {'is' if count == 1 else 'are'} stored:"
        return "\n".join([heading, *map(str, self.models), *self.unreadable])


@tool(name="stored_models", changes_state=False)
def list_stored_models(arguments: Arguments) -> StoredModelList:
    """List the stored models, with their versions and scores."""
    cards, unreadable = ModelStore().list_cards()
    return StoredModelList(
        models=[StoredModel.from_card(card) for card in cards], unreadable=unreadable
    )


class RollbackArguments(Arguments):
    model: str
    from_version: int | None = Field(
        None, description="Refuse unless this version is current, which makes a retry safe."
    )


class RestoredModel(StoredModel):
    def __str__(self) -> str:
        return f"Rolled back. Now in use: {super().__str__()}."


@tool(name="rollback", changes_state=True)
def rollback_model(arguments: RollbackArguments) -> RestoredModel:
    """Put a model's previous version back, undoing a training, retraining or adaptation."""
    return RestoredModel.from_card(ModelStore().rollback(arguments.model, arguments.from_version))


class DeleteArguments(Arguments):
    model: str


class DeletedModel(BaseModel):
    model: str
    versions: list[int]

    def __str__(self) -> str:
        return f"Deleted {self.model}, with its {format_count(len(self.versions), 'version')}."


@tool(name="delete", changes_state=True)
def delete_model(arguments: DeleteArguments) -> DeletedModel:
    """Delete a stored model and all its versions, permanently."""
    return DeletedModel(model=arguments.model, versions=ModelStore().delete(arguments.model))
