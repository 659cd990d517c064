"""The optimizer with which trained weights go on against a `train_attack`."""

from mart.assembly.job import Job
from mart.assembly.model_settings import ModelConfig, architecture_of, stored_group
from mart.assembly.models import shipped_model
from mart.assembly.start import Start
from mart.errors import UserError, require_number
from mart.runtime.console import say
from mart.storage.keys import is_under
from mart.storage.migrations.recipes import read_recipe


def settle_optimizer(job: Job, start: Start) -> None:
    """Put Muon at `model.hardening_lr` into the job's config, unless the user chose an optimizer.

    A model's usual optimizer is for learning its task, and takes far longer to harden it.
    """
    model = job.config["model"]
    rate = model.get("hardening_lr")
    if rate is None:
        return
    require_number("model.hardening_lr", rate)
    if _takes_muon(job, start):
        model["optimizer"] = model["optimizer"] | {"name": "muon", "lr": rate}
        say(f"The optimizer is Muon at model.hardening_lr={rate:g}, to learn against the attack.")
    elif "model.hardening_lr" in job.overridden:
        raise UserError(
            f"model.hardening_lr={rate} would have no effect. It is for trained weights that go on "
            "with a train_attack=, and with no model.optimizer of your own. Set "
            "model.hardening_lr=null, and give the rate as model.optimizer.lr."
        )


def _takes_muon(job: Job, start: Start) -> bool:
    model = job.config["model"]
    attacks = (job.config["train_attack"] or {}).values()
    if not any(attacks) or any(is_under(key, "model.optimizer") for key in job.overridden):
        return False
    stages = read_recipe(start.progress, ("train_attack", "model.optimizer"))
    so_far = stages[-1]["settings"] if stages else {}
    if any(is_under(key, "train_attack") for key in so_far):
        is_muon = so_far.get("model.optimizer.name") == "muon"
        return is_muon and model["optimizer"].get("name") != "muon"  # it goes on as it began
    is_trained = start.weights or model.get("pretrained") or "factory" in model
    return bool(is_trained) and _has_usual_optimizer(model, start)


def _has_usual_optimizer(model: ModelConfig, start: Start) -> bool:
    """Whether it is mart's own, or came with the weights. Another is from the user's YAML."""
    usual = [shipped_model(architecture_of(model)) or {}]
    if start.weights:
        usual.append(stored_group(*start.weights, "model"))
    is_ours = model["optimizer"].get("_target_") == "mart.models.Optimization"
    return is_ours and any(model["optimizer"] == each.get("optimizer") for each in usual)
