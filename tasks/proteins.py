"""Protein homology detection (Chen et al., Section 5.3 and Appendix 4.4) on SCOP (Murzin et al.)."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from fsbench import Data, DataFiles, InputError, Task, metrics, setting

from . import homology, psiblast
from .fasta import MAX_LENGTH, RESIDUES, encode_sequences, read_fasta
from .homology import Problem
from .protein_network import ProteinCnn

EXAMPLES_PER_CLASS = 100
MUTATION_RATE = 0.1

_SCOP167_DIRECTORY, _PUBLISHED_PROBLEM_COUNT = "SCOP167-superfamily", 102
SCOP167 = DataFiles(
    "scop",
    {_SCOP167_DIRECTORY: None},
    ("http://www.bioinf.jku.at/software/LSTM_protein/jLSTM_protein/datasets/",),
    archive=f"{_SCOP167_DIRECTORY}.tar.bz2",
)
_TOP_UP_CAVEATS = {
    "resample": f"Training positives short of {EXAMPLES_PER_CLASS} are repeated; the paper adds PSI-BLAST hits.",
    "psiblast": f"Training positives short of {EXAMPLES_PER_CLASS} are topped up by PSI-BLAST, and then repeated.",
}


@dataclass(frozen=True, kw_only=True)
class Homology(Task):
    """Binary classification problems, each trained on 100 sequences per class and scored on its whole test set."""

    epochs: int = 300
    batch_size: int = 100
    #: The BLAST protein database to search for additional training positives.
    database: str = setting("", location=True)
    #: Becomes "psiblast" if `database` is set. It is a setting so that tables report the changed protocol.
    top_up: Literal["resample", "psiblast"] = "resample"

    classes = 2
    metric = "auroc50"
    learning_rate = 0.01

    def __post_init__(self) -> None:
        if self.database:
            object.__setattr__(self, "top_up", "psiblast")
        elif self.top_up == "psiblast":
            raise InputError(
                "task.top_up=psiblast requires a BLAST database, but task.database is empty: "
                "pass --set task.database=PATH"
            )

    @property
    def caveat(self) -> str:  # type: ignore[override]
        return " ".join([*self.list_caveats(), _TOP_UP_CAVEATS[self.top_up]])

    def list_caveats(self) -> list[str]:
        """Return the `caveat` sentences that state how this task differs from the paper's protocol."""
        return []

    def load_sequences(self, final: bool) -> dict[str, Problem]:
        """Return the reported problems if `final`, else the tuning problems, before any positives are added."""
        raise NotImplementedError

    def example_data(self) -> Data:
        return Data(np.zeros((2, MAX_LENGTH), np.uint8), np.arange(2))

    def problems(self, final: bool) -> dict[str, tuple[Data, Data]]:
        problems = self.load_sequences(final)
        if self.database:
            database = psiblast.Database(self.database)
            problems = {
                name: psiblast.add_positives(p, database, EXAMPLES_PER_CLASS) for name, p in problems.items()
            }
        return {
            name: (
                _encode_labelled(problem.training_positives, problem.training_negatives),
                _encode_labelled(problem.test_positives, problem.test_negatives),
            )
            for name, problem in problems.items()
        }

    def subset(self, data: Data, rng: np.random.Generator) -> Data:
        """Sample 100 examples per class. A smaller class is repeated evenly, so that all its examples are used."""
        indices = [
            np.resize(rng.permutation(np.flatnonzero(data.y == label)), EXAMPLES_PER_CLASS)
            for label in (0, 1)
        ]
        return data.take(np.concatenate(indices))

    def network(self) -> nn.Module:
        return ProteinCnn(self.classes)

    def prepare(self, x: jax.Array) -> jax.Array:
        """Convert codes (n, 400) to one-hot (n, 400, 20). Padding and unknown residues are all zeros."""
        return jax.nn.one_hot(x, len(RESIDUES))

    def augment(self, x: jax.Array, key: jax.Array) -> jax.Array:
        """In half of the sequences, resample each residue with probability 0.1, uniformly from all 20.

        The paper describes flipping binary characters. This mutates residues, as the code of Recurrent
        Kernel Networks (claying/RKN) does, so that inputs stay one-hot. All-zero positions are unchanged.
        """
        sequence_key, residue_key = jax.random.split(key)
        # Random number generation dominates the cost, so one sample decides both the mutation and the new residue.
        samples = jax.random.uniform(residue_key, x.shape[:2])
        new_codes = (samples * (len(RESIDUES) / MUTATION_RATE)).astype(jnp.int32)
        is_selected = jax.random.bernoulli(sequence_key, shape=(len(x), 1))
        is_mutated = (new_codes < len(RESIDUES)) & is_selected & x.any(axis=-1)
        return jnp.where(is_mutated[..., None], self.prepare(new_codes), x)

    def extra_metrics(self, log_probs: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        # Score by logit difference: probabilities round to 1, which would tie all confident predictions.
        scores = log_probs[:, 1] - log_probs[:, 0]
        return {
            "auroc50": metrics.auroc50(labels, scores),
            "auroc_fpr50": metrics.auroc_fpr50(labels, scores),
        }


class Scop(Homology):
    """The SCOP 1.67 superfamily benchmark of Håndstad et al.: 102 problems, 1-D CNN."""

    files: ClassVar[DataFiles] = SCOP167

    def list_caveats(self) -> list[str]:
        if len(self._published_problems) == _PUBLISHED_PROBLEM_COUNT:
            return []
        return [
            f"Not the whole benchmark: the files hold {len(self._published_problems)} problems of its 102."
        ]

    def load_sequences(self, final: bool) -> dict[str, Problem]:
        return {
            name: self._published_problems[name]
            for name in homology.select_half(list(self._published_problems), final)
        }

    @cached_property
    def _published_problems(self) -> dict[str, Problem]:
        files = self.files.read_directory(_SCOP167_DIRECTORY)
        names = homology.list_published_problems(files, str(self.files.locate(_SCOP167_DIRECTORY)))
        return {name: homology.parse_published_problem(files, name) for name in names}


@dataclass(frozen=True, kw_only=True)
class ScopAstral(Homology):
    """Homology problems built from the ASTRAL or SCOPe FASTA file in task.fasta, 1-D CNN.

    Each problem holds out one protein family, and asks whether a sequence belongs to its superfamily. Download the file
    yourself, such as https://scop.berkeley.edu/downloads/scopseq-1.75/astral-scopdom-seqres-gd-sel-gs-bib-95-1.75.fa.
    The published rows used astral95_7329.fa.gz, a name for the 7,329 domains of the GitHub repository
    jcilwz/RemoteHomology. It needs fsbench's proteins extra.
    """

    fasta: str = setting("", location=True)

    def list_caveats(self) -> list[str]:
        return ["Problems built from an ASTRAL file: not comparable with the paper's Table 2."]

    def select_problems(self, names: list[str]) -> list[str]:
        """Return the problems to run, out of the `names` of one half."""
        return names

    def load_sequences(self, final: bool) -> dict[str, Problem]:
        if not self.fasta:
            raise InputError(
                "task.fasta is empty, but must be an ASTRAL or SCOPe FASTA file: pass --set task.fasta=FILE"
            )
        families = homology.group_by_family(read_fasta(Path(self.fasta).expanduser()), self.fasta)
        names = homology.find_held_out_families(families, self.fasta)
        # Tuning problems exclude the reported superfamilies, even as negatives.
        excluded_families = [] if final else homology.select_half(names, final=True)
        selected_names = self.select_problems(homology.select_half(names, final))
        return {name: homology.build_problem(families, name, excluded_families) for name in selected_names}


@dataclass(frozen=True, kw_only=True)
class ReducedScopAstral(ScopAstral):
    """scop_astral limited to 10 problems per half and 40 epochs, for a small CPU."""

    epochs: int = 40

    max_problem_count: ClassVar[int] = 10

    def list_caveats(self) -> list[str]:
        reduced = f"at most {self.max_problem_count} problems, each for {self.epochs} epochs instead of 300"
        return [f"Reduced protocol: {reduced}.", *super().list_caveats()]

    def select_problems(self, names: list[str]) -> list[str]:
        return homology.select_evenly_spaced(names, self.max_problem_count)


def _encode_labelled(positives: list[str], negatives: list[str]) -> Data:
    labels = np.array([1] * len(positives) + [0] * len(negatives), np.int32)
    return Data(encode_sequences(positives + negatives), labels)
