#include "host/binding.h"

#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <linux/mempolicy.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/error.h"

static bool parse_number(const char **text, unsigned long *number) {
    if (!isdigit((unsigned char)**text))
        return false;
    char *end;
    *number = strtoul(*text, &end, 10);
    *text = end + strspn(end, " \n");
    return *number < CPU_SETSIZE;
}

static bool parse_range(const char **text, cpu_set_t *set) {
    *text += strspn(*text, " ");
    unsigned long first;
    if (!parse_number(text, &first))
        return false;
    unsigned long last = first;
    if (**text == '-') {
        ++*text;
        if (!parse_number(text, &last) || last < first)
            return false;
    }
    for (unsigned long member = first; member <= last; member++)
        CPU_SET(member, set);
    return true;
}

static danaus_status add_list(cpu_set_t *set, const char *list, const char *what) {
    for (const char *rest = list; parse_range(&rest, set); rest++) {
        if (!*rest)
            return DANAUS_OK;
        if (*rest != ',')
            break;
    }
    return dn_fail(DANAUS_EINVAL, "\"%s\" is not a list of %s below %d, such as 0-3,8", list, what,
                   CPU_SETSIZE);
}

static danaus_status add_cpus_of_node(cpu_set_t *cpus, int node) {
    char path[64];
    snprintf(path, sizeof path, "/sys/devices/system/node/node%d/cpulist", node);
    FILE *file = fopen(path, "re");
    if (!file)
        return dn_fail(DANAUS_EINVAL, "this machine has no NUMA node %d", node);
    char list[4096];
    bool has_cpus = fgets(list, sizeof list, file) && list[0] != '\n';
    fclose(file);
    return has_cpus ? add_list(cpus, list, "processors")
                    : dn_fail(DANAUS_EINVAL, "NUMA node %d has no processors", node);
}

static danaus_status add_cpus_of_nodes(cpu_set_t *cpus, const char *list) {
    cpu_set_t nodes = {0};
    danaus_status status = add_list(&nodes, list, "NUMA nodes");
    for (int node = 0; !status && node < CPU_SETSIZE; node++)
        if (CPU_ISSET(node, &nodes))
            status = add_cpus_of_node(cpus, node);
    return status;
}

danaus_status dn_binding_parse(dn_binding *binding, const danaus_proc_options *options) {
    *binding = (dn_binding){0};
    danaus_status status = DANAUS_OK;
    if (options->cpus)
        status = add_list(&binding->cpus, options->cpus, "processors");
    else if (options->cpu_nodes)
        status = add_cpus_of_nodes(&binding->cpus, options->cpu_nodes);
    if (!status && options->memory_nodes)
        status = add_list(&binding->memory_nodes, options->memory_nodes, "NUMA nodes");
    return status;
}

/* A spare may have threads by the time that it learns which proc it is. */
static void bind_other_threads(const cpu_set_t *cpus) {
    DIR *tasks = opendir("/proc/self/task");
    if (!tasks)
        return;
    for (struct dirent *task; (task = readdir(tasks));)
        sched_setaffinity((pid_t)strtol(task->d_name, NULL, 10), sizeof *cpus, cpus);
    closedir(tasks);
}

danaus_status dn_binding_apply(const dn_binding *binding) {
    if (CPU_COUNT(&binding->cpus)) {
        if (sched_setaffinity(0, sizeof binding->cpus, &binding->cpus) < 0)
            return dn_fail_errno("cannot bind it to the processors asked for");
        bind_other_threads(&binding->cpus);
    }
    if (CPU_COUNT(&binding->memory_nodes) &&
        syscall(SYS_set_mempolicy, MPOL_BIND, &binding->memory_nodes, CPU_SETSIZE) < 0)
        return dn_fail_errno("cannot bind it to the memory nodes asked for");
    return DANAUS_OK;
}
