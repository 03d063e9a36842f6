"""What a trial uses of Lightning beyond its public interface."""

from lightning.fabric.plugins import DoublePrecision as FabricDoublePrecision
from lightning.fabric.strategies import DDPStrategy as FabricDDPStrategy
from lightning.pytorch.plugins import DoublePrecision
from lightning.pytorch.strategies import DDPStrategy

from gradcomp_lightning.cli.trial import internals


def test_a_strategy_gives_back_its_arguments():
    given = {"find_unused_parameters": True, "precision_plugin": DoublePrecision()}
    assert internals.ddp_arguments(DDPStrategy(**given)) == given
    given = {"find_unused_parameters": True, "precision": FabricDoublePrecision()}
    assert internals.fabric_ddp_arguments(FabricDDPStrategy(**given)) == given
