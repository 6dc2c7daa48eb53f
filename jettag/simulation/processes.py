"""The classes of jets: the Pythia process of each, and its truth-matching criteria."""

from dataclasses import dataclass

QUARKS = (1, 2, 3, 4, 5)
LEPTONS = (11, 13)
SCALARS = (35, 36)  # Pythia has no Higgs pair production, so its two other neutral scalars are used
PRODUCT_STATUS = 23  # Pythia's status of an outgoing particle of the hard process
PARENT_STATUS = 62  # Pythia's status of a resonance when it decays
RESONANCE_MASSES = (30.0, 250.0)


@dataclass(frozen=True)
class Process:
    """A 2 → 2 process, whose outgoing particles give the candidate jets."""

    label: int
    settings: tuple[str, ...]
    # Pairs of PDG codes and a count: exactly that many such decay products must lie within the jet radius.
    required_products: tuple[tuple[tuple[int, ...], int], ...] = ()
    parents: tuple[int, ...] = ()  # PDG codes of the truth particle; by default, it is the nearest parton
    spectral_index: float = 4.0  # the power of pT by which the spectrum falls, far below the beam energy
    # The range of the hard scale, relative to the jets' pT range. A neutrino raises its upper end.
    scale_range: tuple[float, float] = (0.94, 1.1)
    variants: tuple[tuple[str, ...], ...] = ((),)  # extra settings, each for an equal fraction of the jets
    flavour: int | None = None  # for a jet that is labelled by its hadrons: 0, 4, 5 or 15


def _configure_scalar_pair(*decays: str) -> tuple[str, ...]:
    common_settings = (
        "isResonance = on",
        "m0 = 125",
        "mWidth = 0.004",
        "doForceWidth = on",
        "mMin = 120",
        "mMax = 130",
    )
    return (
        *("Higgs:useBSM = on", "HiggsBSM:ffbar2A3H2 = on", "HiggsA3:parity = 1"),
        *(f"{code}:{setting}" for code in SCALARS for setting in (*common_settings, *decays)),
    )


def _force_decay(products: str) -> str:
    return f"oneChannel = 1 1 100 {products}"


def _require_products(codes: tuple[int, ...], count: int) -> tuple[tuple[tuple[int, ...], int], ...]:
    return ((codes, count),)


_HADRONIC_W = ("24:onMode = off", "24:onIfAny = 1 2 3 4 5")
# Pythia can force one W to leptons and the other to quarks only by their charges.
_MIXED_W = tuple(
    ("24:onMode = off", f"24:on{hadronic}IfAny = 1 2 3 4 5", f"24:on{leptonic}IfAny = 11 13")
    for hadronic, leptonic in (("Pos", "Neg"), ("Neg", "Pos"))
)
_TOPS = ("Top:gg2ttbar = on", "Top:qqbar2ttbar = on")
_TO_WW = (
    *_configure_scalar_pair("onMode = off", "onIfMatch = 24 -24"),
    "HiggsH2:coup2W = 1",
    "HiggsA3:coup2W = 1",
)
_ONLY_Z = ("WeakZ0:gmZmode = 2", "23:onMode = off")
_INVISIBLE_Z = (*_ONLY_Z, "23:onIfAny = 12 14 16")
_Z_PAIRS = "WeakDoubleBoson:ffbar2gmZgmZ = on"
INVISIBLE_Z_PAIRS = (_Z_PAIRS, *_INVISIBLE_Z)
# A resonance far wider than its mass has a spectrum that is nearly flat in ln(m).
_BROAD = ("m0 = 100", "mWidth = 300", f"mMin = {RESONANCE_MASSES[0]}", f"mMax = {RESONANCE_MASSES[1]}")
_LIGHT = ("oneChannel = 1 0.34 100 1 -1", "addChannel = 1 0.33 100 4 -4", "addChannel = 1 0.33 100 5 -5")

_Z_AND_PARTON = ("WeakBosonAndParton:qqbar2gmZg = on", "WeakBosonAndParton:qg2gmZq = on")
# Without contact couplings this is Drell-Yan as a 2 → 2 process. Only hadronic decays make τ jets.
_TAU_PAIRS = ("ContactInteractions:QCffbar2tautaubar = on", "15:offIfAny = 11 13")
Z_JETS = Process(0, (*_Z_AND_PARTON, *_INVISIBLE_Z), spectral_index=4.2)
PROCESSES = {
    "QCD": Process(0, ("HardQCD:all = on",), spectral_index=4.6),
    "Tbqq": Process(1, (*_TOPS, *_HADRONIC_W), _require_products(QUARKS, 3), (6,), 4.4),
    "Wqq": Process(2, ("WeakDoubleBoson:ffbar2WW = on", *_HADRONIC_W), _require_products(QUARKS, 2), (24,)),
    "Zqq": Process(3, (_Z_PAIRS, *_ONLY_Z, "23:onIfAny = 1 2 3 4 5"), _require_products(QUARKS, 2), (23,)),
    "Hbb": Process(4, _configure_scalar_pair(_force_decay("5 -5")), _require_products((5,), 2), SCALARS),
    "Hcc": Process(5, _configure_scalar_pair(_force_decay("4 -4")), _require_products((4,), 2), SCALARS),
    "Hgg": Process(6, _configure_scalar_pair(_force_decay("21 21")), _require_products((21,), 2), SCALARS),
    "H4q": Process(7, (*_TO_WW, *_HADRONIC_W), _require_products(QUARKS, 4), SCALARS),
    "Hqql": Process(
        8, _TO_WW, ((QUARKS, 2), (LEPTONS, 1)), SCALARS, scale_range=(0.94, 1.4), variants=_MIXED_W
    ),
    "Tbl": Process(
        9,
        (*_TOPS, "24:onMode = off", "24:onIfAny = 11 13"),
        (((5,), 1), (LEPTONS, 1)),
        (6,),
        4.4,
        (0.94, 1.6),
    ),
    "quark": Process(10, ("HardQCD:qq2qq = on", "HardQCD:qqbar2qqbarNew = on"), _require_products(QUARKS, 1)),
    "gluon": Process(
        11, ("HardQCD:gg2gg = on", "HardQCD:qqbar2gg = on"), _require_products((21,), 1), spectral_index=5.2
    ),
    "resonance": Process(12, _configure_scalar_pair(*_BROAD, *_LIGHT), _require_products(QUARKS, 2), SCALARS),
}
# A neutrino takes part of the momentum of a heavy flavour, and radiation changes that of a soft jet.
FLAVOUR_PROCESSES = {
    "light": Process(13, ("HardQCD:all = on",), spectral_index=4.6, scale_range=(0.85, 1.3), flavour=0),
    "c": Process(14, ("HardQCD:hardccbar = on",), spectral_index=4.8, scale_range=(0.85, 1.4), flavour=4),
    "b": Process(15, ("HardQCD:hardbbbar = on",), spectral_index=4.8, scale_range=(0.85, 1.5), flavour=5),
    "tau": Process(16, _TAU_PAIRS, scale_range=(1, 2.5), flavour=15),
}
PROCESSES |= FLAVOUR_PROCESSES | {
    alias: PROCESSES[name] for alias, name in {"qcd": "QCD", "top": "Tbqq", "w": "Wqq", "z": "Zqq"}.items()
}
