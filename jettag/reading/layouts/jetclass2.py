"""The names of JetClass-II's 188 classes, in the order of its `jet_label`."""

from itertools import product


def _build_class_names() -> tuple[str, ...]:
    parton_pairs = [parton * 2 for parton in "bcsqg"]
    lepton_pairs = ["ee", "mm", "tauhtaue", "tauhtaum", "tauhtauh"]
    two_prong = [*parton_pairs[:4], "bc", "cs", "bq", "cq", "sq", "gg", *lepton_pairs]
    multi_prong = [
        pair + suffix
        for index, pair in enumerate(parton_pairs)
        for suffix in (*parton_pairs[index:], *lepton_pairs, *"bcsqgem")
    ]
    multi_prong += [parton + pair for pair, parton in product(lepton_pairs, "bcsqg")]
    multi_prong += ["qqqb", "qqqc", "qqqs", "bbcq", "ccbs", "ccbq", "ccsq", "sscq"]
    multi_prong += ["qqbc", "qqbs", "qqcs", "bcsq", "bcs", "bcq", "bsq", "csq"]
    semileptonic = product(("e", "m", "taue", "taum", "tauh"), ("bc", "cs", "bq", "cq", "sq", "qq"))
    multi_prong += [f"{quarks}{lepton}v" for lepton, quarks in semileptonic]
    qcd = ["b" * b + "c" * c + "s" * s or "light" for b, c, s in product((2, 1, 0), repeat=3)]
    groups = {"X_": two_prong, "X_YY_": multi_prong, "QCD_": qcd}
    return tuple(prefix + name for prefix, names in groups.items() for name in names)


JETCLASS2_CLASSES = _build_class_names()
