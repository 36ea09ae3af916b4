/* The whole C API. */
#ifndef DANAUS_DANAUS_H
#define DANAUS_DANAUS_H

#include "danaus/actor.h"
#include "danaus/base.h"
#include "danaus/host.h"
#include "danaus/mesh.h"
#include "danaus/network.h"
#include "danaus/program.h"

#endif /* DANAUS_DANAUS_H */
