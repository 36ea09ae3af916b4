/* The conformance suite on the paths that need no hardware. With TEST_FABRIC=real, it runs on this
 * machine's RDMA port instead. */
#include "conformance.h"

#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "rma/fabric.h"
#include "rma/peek.h"

/* A container may forbid it, and so may Yama's stricter modes. */
static bool may_read_a_child(void) {
    int ends[2];
    if (pipe(ends))
        return false;
    char byte;
    pid_t child = fork();
    if (!child) {
        close(ends[1]);
        _exit((int)read(ends[0], &byte, 1));
    }
    dn_peek peek = {.pid = child, .place = {.address = (uintptr_t)ends}};
    bool allowed = !dn_peek_read(&peek, 0, &byte, 1);
    close(ends[0]);
    close(ends[1]);
    waitpid(child, NULL, 0);
    return allowed;
}

int main(void) {
    rig_enter_network();
    const char *fabric = getenv("TEST_FABRIC");
    if (fabric && !strcmp(fabric, "real")) {
        const char *flaw = dn_fabric_get()->flaw;
        return flaw ? puts(flaw) : run_conformance(DN_PATH_VERBS, true);
    }
    int failures = run_conformance(DN_PATH_SOCKET, true) + run_conformance(DN_PATH_TCP, true);
    if (may_read_a_child())
        return failures + run_conformance(DN_PATH_DIRECT, true);
    printf("The direct path is not tested: %s\n", danaus_last_error());
    return failures;
}
