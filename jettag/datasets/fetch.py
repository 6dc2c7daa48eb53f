"""Download public data sets and weights, and check them against their published checksums."""

import http.client
import json
import logging
import shutil
import tarfile
import urllib.error
import urllib.request
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO, cast

from jettag import __version__
from jettag.errors import JettagError, format_option
from jettag.runtime.background import show_progress
from jettag.runtime.files import hash_file, write_atomically, write_json
from jettag.runtime.retry import TransientError, call_with_retries

log = logging.getLogger(__name__)

RETRY_DELAYS = (2, 10, 30, 60)  # seconds
TIMEOUT_SECONDS = 60
TRANSIENT_STATUSES = {408, 416, 429, 500, 502, 503, 504}


@dataclass(frozen=True)
class Dataset:
    url: str
    credit: str
    algorithm: str  # of the checksums, as hashlib names it
    checksums: dict[str, str]  # by each file's path below `url`
    max_bytes: int = 2 << 30  # of one file
    # For each file that is a tar archive, the subdirectory that receives its members.
    archives: dict[str, str] = field(default_factory=dict)


_QUARK_GLUON_SHA256 = (
    "3f27a02eab06e8b83ccc9d25638021e6e24c9361341730961f9d560dee12c257",
    "648e49cd59b5353e0064e7b1a3388d9c2f4a454d3ca67afaa8d0344c836ecb35",
    "09f7b16fa7edb312c0f652bb8504de45f082c4193df65204d693155017272fe9",
    "7dc9a50bb38e9f6fc1f11db18f9bd04f72823c944851746b848dee0bba808537",
    "3e6217aad8e0502f5ce3b6371c61396dfc48a6cf4f26ee377cc7b991b1d2b543",
    "b5b7d742b2599bcbe1d7a639895bca64c28da513dc3620b0e5bbb5801f8c88fd",
    "7d31bc48c15983401e0dbe8fd5ee938c3809d9ee3c909f4adab6daf8b73c14f1",
    "cec0d7b2afa9d955543c597f9b7f3b3767812a68b2401ec870caf3a2ceb98401",
    "e984620f57abe06fc5d0b063f9f84ba54bd3e8c295d2b2419a7b1c6175079ed4",
    "6e3b69196995d6eb3b8e7af874e2b9f93d904624f7a7a73b8ff39f151e3bd189",
    "fa3d386f230b806058ff17e5bd77326ff4bf01d72aa5eb3325c1df2a8825927c",
    "acd49ab7bea8f72ecf699a9a898bccacc8730474259d68406656a5a43d407fb0",
    "2edd55b8bc30c686a0637855e1ba068586eb97041e8114d5540d96db2a7a2e17",
    "7276a8a0e573f9795a47f9d5addc10d2af903c2a0ffa5c848a720ccae93daa90",
    "2068ecfa912e94cd3ce7273b7c77af0bbd5ec57940997e7483b56f03434a6869",
    "41a732ce6321dd593214225b03fb87329607ccae768c705e3896ffecc28bfcca",
    "9d68caeb18f3ccf127b9032f52e63ee011c4381293a3a503f894e5c0741ae215",
    "086053ca611bb04d97fa0b6509b4ffb6955421b067c7b277498f0e5188879331",
    "cdc595f5fedef7db9411a9f93f2786f110073b4d17a523700f625846588b1e44",
    "d07781139320ae134ce4824bc0cefa43fd5003cd97cdf3aed90d4fb12fad8a1d",
)
_JETCLASS_TRAIN_MD5 = (
    "de4fd2dca2e68ab3c85d5cfd3bcc65c3",
    "9722a359c5ef697bea0fbf79bf50f003",
    "1e9f66cd1f915f9d10e90ae1d7761720",
    "47348fc8985319fa4806da87500482fa",
    "6b0ce16bd93b442a8d51914466990279",
    "416e347512e716de51d392bee327b8e9",
    "e9b9c1557b1b39bf0a16e4ab631ae451",
    "5bfc6cb285ccb7680cefa9ac82ad1a2e",
    "540c1a0d66dfad78d2b363c5740ccf86",
    "668f40b3275167ff7104c48317c0ae2a",
)
_JETCLASS_ARCHIVES = {  # the subdirectory and the checksum of each
    "JetClass_Pythia_val_5M.tar": ("val_5M", "7235ccb577ed85023ea3ab4d5e6160cf"),
    "JetClass_Pythia_test_20M.tar": ("test_20M", "64e5156d26d101adeb43b8388207d767"),
    **{
        f"JetClass_Pythia_train_100M_part{index}.tar": ("train_100M", checksum)
        for index, checksum in enumerate(_JETCLASS_TRAIN_MD5)
    },
}

_WEAVER_MODELS_URL = "https://raw.githubusercontent.com/jet-universe/particle_transformer/main"
_JETCLASS_FULL_CONFIG = {
    "data/JetClass/JetClass_full.yaml": "185454c9614a72b244b716f4f8281f14ec83226833ecea102484036805dcf7a0"
}
DATASETS = {
    "top-tagging": Dataset(
        "https://zenodo.org/records/2603256/files",
        "Top Quark Tagging Reference Dataset: Kasieczka, Plehn, Thompson and Russel; CC BY 4.0.",
        "md5",
        {
            "train.h5": "45663819f47c13724f67eb0fd80bfa5c",
            "val.h5": "dca4b7248027618f041f9baa86d360fc",
            "test.h5": "13163479dee30a5fe546e4536cc3d04d",
        },
    ),
    "quark-gluon": Dataset(
        "https://zenodo.org/records/3164691/files",
        "Pythia8 Quark and Gluon Jets for Energy Flow: Komiske, Metodiev and Thaler.",
        "sha256",
        {f"QG_jets_{i}.npz" if i else "QG_jets.npz": digest for i, digest in enumerate(_QUARK_GLUON_SHA256)},
    ),
    "jetclass": Dataset(
        "https://zenodo.org/records/6619768/files",
        "JetClass: Qu, Li and Qian. All of it takes about 190 GB.",
        "md5",
        {name: checksum for name, (_, checksum) in _JETCLASS_ARCHIVES.items()},
        max_bytes=64 << 30,
        archives={name: subdirectory for name, (subdirectory, _) in _JETCLASS_ARCHIVES.items()},
    ),
    "part": Dataset(
        _WEAVER_MODELS_URL,
        "Particle Transformer trained on JetClass, with its data config: Qu, Li and Qian; MIT licence.",
        "sha256",
        {
            **_JETCLASS_FULL_CONFIG,
            "models/ParT_full.pt": "61e752f80d7c237d4b18b97705df416a8518dd9e3d5a78a8bbdeebadd787fec0",
        },
    ),
    "particlenet": Dataset(
        _WEAVER_MODELS_URL,
        "ParticleNet trained on JetClass, with its data configs: Qu, Li and Qian; MIT licence.",
        "sha256",
        {
            **_JETCLASS_FULL_CONFIG,
            "data/JetClass/JetClass_kin.yaml": (
                "bbc4c8ad1d843d23a9865b3ccbff1560ba7a4d0e46a0ae5fd458f15511ab76fb"
            ),
            "data/JetClass/JetClass_kinpid.yaml": (
                "891d2650bd6abd7b7930c2e47c39c8c4b1c1aba5aa0ee8397a02026d8192959d"
            ),
            "models/ParticleNet_full.pt": (
                "375b81543769f4a0bd2de9818c5885a04c735b5462a64dcadc2a088edaf3d1d2"
            ),
            "models/ParticleNet_kin.pt": "73aff244c657db0f7b62abe9ad13ec007c17cf10057ff1ad54c320f3bd4a4f26",
            "models/ParticleNet_kinpid.pt": (
                "f56876afb26a7f0782407fc4fde2502ac23656b47a970ad912e58502a0b8839b"
            ),
        },
    ),
    "mnist": Dataset(
        "https://ossci-datasets.s3.amazonaws.com/mnist",
        "The MNIST database of handwritten digits: LeCun, Cortes and Burges.",
        "md5",
        {
            "train-images-idx3-ubyte.gz": "f68b3c2dcbeaaa9fbdd348bbdeb94873",
            "train-labels-idx1-ubyte.gz": "d53e105ee54ea40749a09fcbcd1e9432",
            "t10k-images-idx3-ubyte.gz": "9fb629c4189551a2d022fa330f9573f3",
            "t10k-labels-idx1-ubyte.gz": "ec29112dd5afa0611ce80d1b7f02629c",
        },
    ),
}


def fetch_dataset(
    name: str,
    out: str | Path,
    *,
    only: list[str] | None = None,
    mirror: str | None = None,
    overwrite: bool = False,
) -> list[Path]:
    """Download the data set `name` into the directory `out`, and return the paths of its files.

    `only` selects files by name. `mirror` is the URL of a directory with the same files. An existing file is
    kept if it has the published checksum, and is otherwise replaced only with `overwrite`. An archive is
    unpacked, and deleted unless it existed before. Its directory is returned instead of it.
    """
    if name not in DATASETS:
        raise JettagError(f"Unknown data set `{name}`. Choose among {', '.join(DATASETS)}.")
    dataset = DATASETS[name]
    remote_paths = {Path(remote_path).name: remote_path for remote_path in dataset.checksums}
    if unknown_names := set(only or ()) - set(remote_paths):
        raise JettagError(f"{name} has no file {unknown_names.pop()}. It has {', '.join(remote_paths)}.")
    base_url = (mirror or dataset.url).rstrip("/")
    if not base_url.startswith(("http://", "https://")):
        raise JettagError(f"{base_url}: a mirror's address must start with http:// or https://.")
    log.info(dataset.credit)
    paths = [Path(out, file_name) for file_name in only or remote_paths]
    existing_paths = set(filter(Path.exists, paths))
    for path in paths:
        remote_path = remote_paths[path.name]
        subdirectory = dataset.archives.get(path.name)
        if subdirectory and is_unpacked(path, subdirectory):
            log.info("%s is already unpacked.", path)
            continue
        if has_published_checksum(dataset, path, remote_path):
            log.info("%s is already downloaded.", path)
        elif path.exists() and not overwrite:
            advice = f"Give {format_option('overwrite')} or another output directory."
            raise JettagError(f"{path}: exists, and is not the published file. {advice}")
        else:
            url = f"{base_url}/{path.name if mirror else remote_path}?download=1"
            _download_file(url, path, dataset, dataset.checksums[remote_path])
        if subdirectory:
            _unpack_archive(path, subdirectory)
            if path not in existing_paths:
                path.unlink()
    return list(dict.fromkeys(Path(out, dataset.archives.get(path.name, path.name)) for path in paths))


def has_published_checksum(dataset: Dataset, path: Path, remote_path: str) -> bool:
    """Whether `path` is a copy of the file `remote_path` of `dataset`."""
    return path.is_file() and hash_file(path, dataset.algorithm) == dataset.checksums[remote_path]


def is_unpacked(archive_path: Path, subdirectory: str) -> bool:
    """Whether the verified archive was unpacked into `subdirectory`, and its members kept their sizes."""
    try:
        sizes = json.loads(_get_manifest_path(archive_path).read_bytes())
        directory = archive_path.parent / subdirectory
        return all((directory / name).stat().st_size == size for name, size in sizes.items())
    except OSError, ValueError:
        return False


def _get_manifest_path(archive_path: Path) -> Path:
    return archive_path.with_name(f".{archive_path.name}.json")


def _unpack_archive(path: Path, subdirectory: str) -> None:
    """Write each regular file of the archive into `subdirectory` by its base name, and then a manifest."""
    sizes = {}
    with tarfile.open(path) as archive:
        for member in filter(tarfile.TarInfo.isfile, archive):
            member_path = path.parent / subdirectory / Path(member.name).name
            with write_atomically(member_path) as temporary_path, temporary_path.open("wb") as file:
                shutil.copyfileobj(cast(BinaryIO, archive.extractfile(member)), file)
            sizes[member_path.name] = member.size
    write_json(_get_manifest_path(path), sizes)


def _download_file(url: str, path: Path, dataset: Dataset, checksum: str) -> None:
    def attempt_download() -> None:
        _resume_download(url, file, path.name, dataset.max_bytes)
        file.flush()
        if hash_file(temporary_path, dataset.algorithm) != checksum:
            file.truncate(file.seek(0))
            raise TransientError(f"{url}: its {dataset.algorithm} checksum is not the published one")

    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        try:
            call_with_retries(attempt_download, RETRY_DELAYS, warn=True)
        except TransientError as error:
            advice = f"Try again later, or give {format_option('mirror', 'URL')}."
            raise JettagError(f"{error}, after {len(RETRY_DELAYS) + 1} attempts. {advice}") from None


def _resume_download(url: str, file: BinaryIO, title: str, max_bytes: int) -> None:
    """Append the bytes that `file` lacks. This uses urllib, since fsspec's HTTP needs the `remote` extra."""
    request = urllib.request.Request(url, headers={"User-Agent": f"jettag/{__version__}"})
    if file.tell():
        request.add_header("Range", f"bytes={file.tell()}-")
    try:
        response = urllib.request.urlopen(request, timeout=TIMEOUT_SECONDS)
    except urllib.error.HTTPError as error:
        message = f"{url}: the server answers {error.code} {error.reason}"
        if error.code not in TRANSIENT_STATUSES:
            raise JettagError(f"{message}. Check the address.") from None
        if error.code == http.client.REQUESTED_RANGE_NOT_SATISFIABLE:
            file.truncate(file.seek(0))
        raise TransientError(message) from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise TransientError(f"{url}: no connection ({getattr(error, 'reason', error)})") from None
    with response, show_progress(f"{title} (bytes)", response.length) as advance:
        if response.status != http.client.PARTIAL_CONTENT:
            file.truncate(file.seek(0))
        while content := _read_chunk(response, url):
            advance(file.write(content))
            if file.tell() > max_bytes:
                raise JettagError(f"{url}: sends more than {max_bytes:,} bytes. Check the address.")


def _read_chunk(response: http.client.HTTPResponse, url: str) -> bytes:
    with suppress(OSError, http.client.HTTPException):
        content = response.read(1 << 20)
        if content or not response.length:  # `length` counts the bytes that are still expected
            return content
    raise TransientError(f"{url}: the connection was interrupted")
