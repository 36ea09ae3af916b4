#include "bed.h"

#include <dirent.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/memory.h"
#include "rma/fabric.h"

static const char *present;

int run_on_each_transport(const struct CMUnitTest *tests, size_t count) {
    const char *fabric = getenv("TEST_FABRIC");
    bool real = fabric && !strcmp(fabric, "real");
    const char *names[] = {"shm", real ? "ibverbs" : "tcp"};
    const char *temporary = getenv("TMPDIR");
    char *folder = dn_format("%s/danaus-heal-XXXXXX", temporary ? temporary : "/tmp");
    if (!mkdtemp(folder))
        abort();
    char *key = dn_format("%s/key", folder);
    setenv("DANAUS_KEY_FILE", key, 1);
    setenv("DANAUS_RDMA_DISABLE_IBVERBS", real ? "0" : "1", 1);
    unsetenv("DANAUS_INTERFACE");
    /* It keeps descriptors, which no test should take for a leak. */
    dn_fabric_get();
    int failures = 0;
    for (size_t i = 0; i < DN_COUNT(names); i++) {
        present = names[i];
        failures += _cmocka_run_group_tests(present, tests, count, NULL, NULL);
        setenv("DANAUS_INTERFACE", "127.0.0.1", 1);
    }
    unlink(key);
    rmdir(folder);
    free(key);
    free(folder);
    return failures;
}

const char *transport(void) {
    return present;
}

dn_locator_text address_of(const dn_rma_owner *owner) {
    dn_locator locator;
    assert_int_equal(dn_locator_parse(&locator, dn_rma_owner_address(owner)), DANAUS_OK);
    locator.host += strcmp(present, "shm") != 0;
    return dn_locator_format(&locator);
}

pair pair_start(void) {
    pair both;
    assert_int_equal(dn_rma_owner_start(&both.owner), DANAUS_OK);
    assert_int_equal(dn_rma_connect(address_of(both.owner).text, 120 * DN_SECOND, &both.reader),
                     DANAUS_OK);
    return both;
}

void pair_free(pair both) {
    dn_rma_close(both.reader);
    dn_rma_owner_free(both.owner);
}

void publish_bytes(dn_rma_owner *owner, uint64_t key, const void *data, size_t size) {
    dn_rma_region region;
    assert_int_equal(dn_rma_region_create(&region, size), DANAUS_OK);
    assert_int_equal(dn_rma_region_write(region, 0, data, size), DANAUS_OK);
    assert_int_equal(dn_rma_publish(owner, key, region), DANAUS_OK);
}

uint64_t patiently(void) {
    return dn_deadline_ns(120 * DN_SECOND);
}

size_t open_descriptors(void) {
    DIR *folder = opendir("/proc/self/fd");
    size_t count = 0;
    while (folder && readdir(folder))
        count++;
    if (folder)
        closedir(folder);
    return count;
}
