#include "rma/fabric.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/memory.h"
#include "base/random.h"
#include "rma/queue.h"

#define LIBRARY "libibverbs.so.1"

enum { MOST_READS_AT_ONCE = 16, MOST_GIDS = 256, MOST_EXPLANATIONS = 8 };

typedef struct symbol {
    const char *name, *version;
    size_t offset;
} symbol;

#define SYMBOL(result, name, parameters, version)                                                  \
    {#name, "IBVERBS_" version, offsetof(dn_ibverbs, name)},

static const symbol required[] = {DN_IBV_REQUIRED(SYMBOL, DN_IBV_STRUCT)};
static const symbol optional[] = {DN_IBV_OPTIONAL(SYMBOL, DN_IBV_STRUCT)};

static bool resolve(void *library, symbol wanted, dn_ibverbs *verbs) {
    void *address = dlvsym(library, wanted.name, wanted.version);
    memcpy((char *)verbs + wanted.offset, (const void *)&address, sizeof address);
    return address;
}

static danaus_status load(dn_ibverbs *verbs) {
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL);
    if (!library)
        return dn_fail(DANAUS_ENOTFOUND, "libibverbs is not installed: %s", dlerror());
    for (size_t i = 0; i < DN_COUNT(required); i++)
        if (!resolve(library, required[i], verbs))
            return dn_fail(DANAUS_ENOTFOUND, LIBRARY " lacks %s: rdma-core 32 or newer is needed",
                           required[i].name);
    for (size_t i = 0; i < DN_COUNT(optional); i++)
        resolve(library, optional[i], verbs);
    return DANAUS_OK;
}

/* Whether DANAUS_RDMA_NICS, a list of `device` or `device:port`, allows a port. */
static bool is_allowed(const char *name) {
    const char *list = getenv("DANAUS_RDMA_NICS");
    if (!list || !*list)
        return true;
    char *names = dn_format(",%s,", list), *port = dn_format(",%s,", name);
    char *device = dn_format(",%.*s,", (int)strcspn(name, ":"), name);
    bool allowed = strstr(names, port) || strstr(names, device);
    free(names);
    free(port);
    free(device);
    return allowed;
}

/* RoCE v2 is routable, and its IPv4 address is the one that sites set up. */
static int merit(const struct dn_ibv_gid_entry *entry) {
    static const uint8_t mapped[12] = {[10] = 0xff, [11] = 0xff};
    bool link_local = entry->gid[0] == 0xfe && entry->gid[1] == 0x80;
    int reach = !memcmp(entry->gid, mapped, sizeof mapped) ? 3 : link_local ? 1 : 2;
    return reach + (entry->gid_type == DN_IBV_GID_TYPE_ROCE_V2 ? 3 : 0);
}

static danaus_status choose_gid(dn_nic *nic, int count) {
    const char *asked = getenv("DANAUS_RDMA_GID_INDEX");
    int best = 0;
    for (int i = 0; i < DN_MIN(count, MOST_GIDS); i++) {
        char number[16];
        snprintf(number, sizeof number, "%d", i);
        struct dn_ibv_gid_entry entry;
        if ((asked && *asked && strcmp(asked, number) != 0) ||
            nic->verbs->_ibv_query_gid_ex(nic->context, nic->port, (uint32_t)i, &entry, 0,
                                          sizeof entry) ||
            merit(&entry) <= best)
            continue;
        best = merit(&entry);
        nic->gid_index = (uint8_t)i;
        memcpy(nic->gid, entry.gid, sizeof nic->gid);
    }
    if (best)
        return DANAUS_OK;
    return asked && *asked
               ? dn_fail(DANAUS_ENOTFOUND, "it has no address at DANAUS_RDMA_GID_INDEX=%s", asked)
               : dn_fail(DANAUS_ENOTFOUND, "it has no address");
}

/* Both fields have one bit set. */
static unsigned gigabits_of(const struct dn_ibv_port_attr *port) {
    static const unsigned lanes[] = {1, 4, 8, 12, 2, 0, 0, 0};
    static const unsigned tenths[] = {25, 50, 100, 100, 140, 250, 500, 1000};
    if (!port->active_width || !port->active_speed)
        return 0;
    return lanes[__builtin_ctz(port->active_width)] * tenths[__builtin_ctz(port->active_speed)] /
           10;
}

static void locate(dn_nic *nic, const struct dn_ibv_device *device) {
    char *link = dn_format("%s/device", device->ibdev_path);
    char *path = dn_format("%s/numa_node", link);
    nic->place = realpath(link, NULL);
    FILE *file = fopen(path, "re");
    char line[16];
    if (file && fgets(line, sizeof line, file))
        nic->numa_node = (int)strtol(line, NULL, 10);
    if (file)
        (void)fclose(file);
    free(path);
    free(link);
}

static danaus_status light_beacon(dn_nic *nic) {
    /* A page of its own, since on older kernels a forked child loses each registered page. */
    size_t page = (size_t)getpagesize();
    if (!(nic->beacon = aligned_alloc(page, page)))
        return dn_fail(DANAUS_ENOMEM, "no memory for a page");
    *nic->beacon = dn_random_id();
    return dn_register(&nic->beacon_registration, nic, nic->beacon, sizeof *nic->beacon,
                       DN_IBV_ACCESS_REMOTE_READ);
}

static danaus_status read_own_beacon(const dn_nic *nic) {
    dn_queue *queue;
    danaus_status status = dn_queue_open(&queue, nic);
    if (status)
        return status;
    dn_queue *other = NULL;
    if (!(status = dn_queue_open(&other, nic)) &&
        !(status = dn_queue_connect(queue, dn_queue_card(other))) &&
        !(status = dn_queue_connect(other, dn_queue_card(queue))))
        status = dn_queue_probe(queue, DN_NO_LIMITS, -1);
    dn_queue_free(queue);
    dn_queue_free(other);
    return status;
}

static danaus_status bring_up(dn_nic *nic, struct dn_ibv_device *device, uint8_t *port_count) {
    const dn_ibverbs *verbs = nic->verbs;
    if (!(nic->context = verbs->ibv_open_device(device)))
        return dn_fail_errno("it cannot be opened");
    struct dn_ibv_device_attr limits;
    struct dn_ibv_port_attr port = {0};
    if ((errno = verbs->ibv_query_device(nic->context, &limits)) ||
        (errno = verbs->ibv_query_port(nic->context, nic->port, &port)))
        return dn_fail_errno("it cannot be queried");
    *port_count = limits.phys_port_cnt;
    nic->ethernet = port.link_layer == DN_IBV_LINK_LAYER_ETHERNET;
    nic->gigabits = gigabits_of(&port);
    nic->lid = port.lid;
    nic->mtu = (uint8_t)port.active_mtu;
    int reads = DN_MIN(limits.max_qp_rd_atom, limits.max_qp_init_rd_atom);
    nic->reads_at_once = (uint8_t)DN_MIN(reads, MOST_READS_AT_ONCE);
    locate(nic, device);
    if (!is_allowed(nic->name))
        return dn_fail(DANAUS_ENOTFOUND, "DANAUS_RDMA_NICS leaves it out");
    if (port.state != DN_IBV_PORT_ACTIVE)
        return dn_fail(DANAUS_ENOTFOUND, "its link is not active");
    danaus_status status = choose_gid(nic, port.gid_tbl_len);
    if (status)
        return status;
    if (!(nic->pd = verbs->ibv_alloc_pd(nic->context)))
        return dn_fail_errno("it gives no protection domain");
    return (status = light_beacon(nic)) ? status : read_own_beacon(nic);
}

static void shut_down(dn_nic *nic) {
    dn_deregister(&nic->beacon_registration);
    free(nic->beacon);
    if (nic->pd)
        nic->verbs->ibv_dealloc_pd(nic->pd);
    if (nic->context)
        nic->verbs->ibv_close_device(nic->context);
}

static void add_ports(dn_fabric *fabric, struct dn_ibv_device *device) {
    uint8_t port_count = 1;
    for (unsigned port = 1; port <= port_count && fabric->count < DN_MAX_NICS; port++) {
        dn_nic *nic = &fabric->nics[fabric->count++];
        *nic = (dn_nic){.verbs = &fabric->verbs, .port = (uint8_t)port, .numa_node = -1};
        snprintf(nic->name, sizeof nic->name, "%s:%d", device->name, nic->port);
        if (bring_up(nic, device, &port_count)) {
            nic->flaw = dn_strdup(danaus_last_error());
            shut_down(nic);
        }
    }
}

static danaus_status survey(dn_fabric *fabric) {
    const dn_ibverbs *verbs = &fabric->verbs;
    int count = 0;
    struct dn_ibv_device **devices = verbs->ibv_get_device_list(&count);
    if (!devices)
        return errno == ENOSYS ? dn_fail(DANAUS_ENOTFOUND, "the kernel offers no RDMA")
                               : dn_fail_errno("libibverbs cannot list the devices");
    if (count && (!verbs->ibv_is_fork_initialized ||
                  verbs->ibv_is_fork_initialized() != DN_IBV_FORK_UNNEEDED))
        verbs->ibv_fork_init();
    for (int i = 0; i < count; i++)
        add_ports(fabric, devices[i]);
    verbs->ibv_free_device_list(devices);
    if (!fabric->count)
        return dn_fail(DANAUS_ENOTFOUND, "there is no RDMA device");
    if (dn_fabric_choose(fabric, NULL, -1, 0))
        return DANAUS_OK;
    dn_set_error("no RDMA port works");
    for (size_t i = 0; i < fabric->count; i++)
        dn_set_error("%s; %s: %s", danaus_last_error(), fabric->nics[i].name, fabric->nics[i].flaw);
    return DANAUS_ENOTFOUND;
}

static danaus_status check_setting(void) {
    const char *setting = getenv("DANAUS_RDMA_DISABLE_IBVERBS");
    bool off = setting && (!strcmp(setting, "1") || !strcasecmp(setting, "true"));
    return off ? dn_fail(DANAUS_ENOTFOUND, "DANAUS_RDMA_DISABLE_IBVERBS is set") : DANAUS_OK;
}

dn_fabric *dn_fabric_open(void) {
    dn_fabric *fabric = dn_alloc(1, sizeof *fabric);
    if (check_setting() || load(&fabric->verbs) || survey(fabric))
        fabric->flaw = dn_strdup(danaus_last_error());
    return fabric;
}

void dn_fabric_free(dn_fabric *fabric) {
    for (size_t i = 0; i < fabric->count; i++) {
        if (!fabric->nics[i].flaw)
            shut_down(&fabric->nics[i]);
        free(fabric->nics[i].flaw);
        free(fabric->nics[i].place);
    }
    free(fabric->flaw);
    free(fabric);
}

static pthread_mutex_t opening = PTHREAD_MUTEX_INITIALIZER;
static dn_fabric *opened;
static pid_t opener;

static uint64_t explained[MOST_EXPLANATIONS];

static void unlock_in_child(void) {
    pthread_mutex_init(&opening, NULL);
}

static void watch_forks(void) {
    pthread_atfork(NULL, NULL, unlock_in_child);
}

const dn_fabric *dn_fabric_get(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    pthread_mutex_lock(&opening);
    /* A forked child can neither use nor close what its parent opened. */
    if (opener != getpid()) {
        opened = dn_fabric_open();
        opener = getpid();
    }
    pthread_mutex_unlock(&opening);
    return opened;
}

void dn_fabric_explain_fallback(const char *reason) {
    uint64_t mark = 1;
    for (const char *at = reason; *at; at++)
        mark = dn_mix(mark + (unsigned char)*at);
    if (!dn_fabric_get()->count)
        return;
    pthread_mutex_lock(&opening);
    size_t place = 0;
    while (place < MOST_EXPLANATIONS && explained[place] && explained[place] != mark)
        place++;
    if (place < MOST_EXPLANATIONS && !explained[place]) {
        explained[place] = mark;
        (void)fprintf(stderr, "danaus: using TCP instead of RDMA: %s\n", reason);
    }
    pthread_mutex_unlock(&opening);
}
