"""Run as a process of its own, which tells each result as it comes, since the next may hang."""

from danaus import _device, _gpu
from danaus._gpu.survey import tell

TRIALS = ("copy", "virtual", "share", "dmabuf", "collective")


def main() -> None:
    try:
        driver = _gpu.open_driver()
    except OSError as error:
        tell(no_driver=str(error))
        return
    tell(driver=driver)
    try:
        tell(library=_device.collective_library(driver["platform"]))
    except OSError as error:
        tell(no_library=str(error))
    for what in TRIALS:
        # Setting the library up takes seconds a GPU, and what is wrong with it is wrong on all.
        for device in range(1 if what == "collective" else len(driver["devices"])):
            try:
                _device.try_out(device, what)  # type: ignore[arg-type]
                flaw = None
            except (OSError, MemoryError) as error:
                flaw = str(error)
            tell(**{f"{what} {device}": flaw})


if __name__ == "__main__":
    main()
