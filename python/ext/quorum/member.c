/* Member. No Python object is made while the member is borrowed: that could run a finalizer which
 * uses it. */
#include "quorum/binding.h"

#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/error.h"
#include "base/memory.h"
#include "quorum/client.h"

typedef struct member_object {
    PyObject ob_base;
    dn_member_client *client;
    pid_t owner;
    PyObject *hook;
    PyObject *roster; /* converted, so that a step costs the same with any number of peers */
    uint64_t roster_version;
} member_object;

static PyObject *member_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {"address", "replica",    "incarnation",     "rank",     "ranks", "name",
                            "data",    "abort_hook", "connect_timeout", "key_file", NULL};
    dn_member_client_options options = {
        .hello = {.slot = DN_ANY_SLOT, .ranks = 1},
        .connect_timeout_ns = 60 * DN_SECOND,
    };
    dn_hello *hello = &options.hello;
    PyObject *hook = Py_None;
    if (!PyArg_ParseTupleAndKeywords(
            args, keywords, "s|$O&O&O&O&O&O&OO&z:Member", names, &options.address,
            dn_convert_optional_u32, &hello->slot, dn_convert_u64, &hello->incarnation,
            dn_convert_u32, &hello->rank, dn_convert_u32, &hello->ranks, dn_convert_view,
            &hello->name, dn_convert_view, &hello->data, &hook, dn_convert_timeout,
            &options.connect_timeout_ns, &options.key_file))
        return NULL;
    if (hook != Py_None) {
        const dn_abort_hook *given = PyCapsule_GetPointer(hook, DN_ABORT_HOOK_CAPSULE);
        if (!given)
            return NULL;
        options.hook = *given;
    }
    member_object *self = (member_object *)PyType_GenericAlloc(type, 0);
    if (!self)
        return NULL;
    self->owner = getpid();
    self->hook = Py_NewRef(hook);
    PyThreadState *thread = PyEval_SaveThread();
    danaus_status status = dn_member_client_start(&options, &self->client);
    PyEval_RestoreThread(thread);
    if (!status)
        return (PyObject *)self;
    Py_DECREF(self);
    return dn_raise(status);
}

static void member_dealloc(member_object *self) {
    if (self->client && self->owner == getpid())
        dn_member_client_free(self->client);
    Py_XDECREF(self->hook);
    Py_XDECREF(self->roster);
    dn_free_object((PyObject *)self);
}

static dn_member *borrow(member_object *self) {
    return dn_check_process(self->owner, "Member") ? dn_member_client_borrow(self->client) : NULL;
}

static PyObject *give_back(member_object *self, danaus_status status) {
    dn_member_client_give_back(self->client);
    return status ? dn_raise(status) : Py_NewRef(Py_None);
}

typedef bool condition(dn_member *member, uint64_t argument);

static bool has_plan_after(dn_member *member, uint64_t serial) {
    return member->serial > serial && !member->failure;
}

static bool has_next_plan(dn_member *member, uint64_t unused) {
    (void)unused;
    return dn_member_take_plan(member);
}

static bool is_confirmed(dn_member *member, uint64_t ticket) {
    return member->confirmations >= ticket && !member->failure;
}

/* Returns false, with an exception set, or else fills `copy` if it is given. */
static bool wait_for(member_object *self, condition *holds, uint64_t argument, uint64_t timeout_ns,
                     dn_plan_copy *copy, uint64_t known_version) {
    if (!dn_check_process(self->owner, "Member"))
        return false;
    uint64_t deadline_ns = dn_deadline_ns(timeout_ns);
    danaus_status status;
    do {
        PyThreadState *thread = PyEval_SaveThread();
        dn_member *member = dn_member_client_borrow(self->client);
        uint64_t until_ns = dn_slice_end_ns(deadline_ns);
        status = DANAUS_OK;
        while (!status && !holds(member, argument))
            status = dn_member_client_wait(self->client, until_ns);
        if (!status && copy)
            dn_plan_copy_make(copy, member, known_version);
        dn_member_client_give_back(self->client);
        PyEval_RestoreThread(thread);
    } while (dn_keep_waiting(&status, deadline_ns));
    if (status)
        dn_raise_unless_raised(status);
    return !status;
}

static PyObject *wait_for_plan(member_object *self, condition *holds, uint64_t argument,
                               uint64_t timeout_ns) {
    /* Another thread may replace the converted roster while we wait. */
    PyObject *roster = Py_XNewRef(self->roster), *plan = NULL;
    dn_plan_copy copy = {0};
    if (wait_for(self, holds, argument, timeout_ns, &copy, self->roster_version)) {
        if (copy.roster.count) {
            Py_XDECREF(roster);
            roster = dn_roster_to_python(&copy);
        }
        if (roster && copy.roster.version > self->roster_version) {
            PyObject *old = self->roster;
            self->roster = Py_NewRef(roster);
            self->roster_version = copy.roster.version;
            Py_XDECREF(old);
        }
        plan = roster ? dn_plan_to_python(&copy, roster) : NULL;
    }
    dn_plan_copy_free(&copy);
    Py_XDECREF(roster);
    return plan;
}

static PyObject *member_latest(member_object *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"timeout", "after", NULL};
    uint64_t timeout_ns = DANAUS_FOREVER, after = 0;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "|O&$O&:latest", names, dn_convert_timeout,
                                     &timeout_ns, dn_convert_u64, &after))
        return NULL;
    return wait_for_plan(self, has_plan_after, after, timeout_ns);
}

static bool parse_timeout(PyObject *args, PyObject *keywords, uint64_t *timeout_ns) {
    static char *names[] = {"timeout", NULL};
    *timeout_ns = DANAUS_FOREVER;
    return PyArg_ParseTupleAndKeywords(args, keywords, "|O&", names, dn_convert_timeout,
                                       timeout_ns);
}

static PyObject *member_next_plan(member_object *self, PyObject *args, PyObject *keywords) {
    uint64_t timeout_ns;
    if (!parse_timeout(args, keywords, &timeout_ns))
        return NULL;
    return wait_for_plan(self, has_next_plan, 0, timeout_ns);
}

static PyObject *member_confirm(member_object *self, PyObject *args, PyObject *keywords) {
    uint64_t timeout_ns;
    dn_member *member = parse_timeout(args, keywords, &timeout_ns) ? borrow(self) : NULL;
    if (!member)
        return NULL;
    uint64_t ticket = dn_member_confirm(member);
    dn_member_client_give_back(self->client);
    return wait_for(self, is_confirmed, ticket, timeout_ns, NULL, 0) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *member_enter(member_object *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"position",         "commits", "microbatches",
                            "steps_per_commit", "exact",   "init_sync",
                            "contribute",       "at_once", NULL};
    dn_entry entry = {.terms.steps_per_commit = 1};
    PyObject *position = Py_None;
    uint64_t commits = 0;
    int exact = 0, init_sync = 0, contribute = 1, at_once = 0;
    if (!PyArg_ParseTupleAndKeywords(
            args, keywords, "|$OO&O&O&pppp:enter", names, &position, dn_convert_u64, &commits,
            dn_convert_u32, &entry.terms.microbatches, dn_convert_u32,
            &entry.terms.steps_per_commit, &exact, &init_sync, &contribute, &at_once) ||
        (position != Py_None && !dn_convert_view(position, &entry.position)))
        return NULL;
    entry.terms.exact = exact;
    entry.init_sync = init_sync;
    entry.contribute = contribute;
    entry.at_once = at_once;
    dn_member *member = borrow(self);
    if (!member)
        return NULL;
    if (position == Py_None)
        dn_position_write(
            &(dn_position){.commits = commits, .step = commits * entry.terms.steps_per_commit},
            &entry.position);
    danaus_status status = dn_member_enter(member, &entry);
    if (position == Py_None)
        dn_buffer_free(&entry.position);
    return give_back(self, status);
}

static int convert_loss(PyObject *loss, void *vote) {
    dn_vote *result = vote;
    result->has_loss = loss != Py_None;
    result->loss = result->has_loss ? PyFloat_AsDouble(loss) : 0;
    return !PyErr_Occurred();
}

static int convert_digest(PyObject *digest, void *vote) {
    dn_vote *result = vote;
    result->has_digest = digest != Py_None;
    result->digest = result->has_digest ? PyLong_AsUnsignedLongLongMask(digest) : 0;
    return !PyErr_Occurred();
}

static int convert_count(PyObject *number, void *count) {
    if (!dn_convert_optional_u32(number, count))
        return 0;
    if (number != Py_None && *(uint32_t *)count > DN_MAX_LEASE)
        PyErr_Format(PyExc_ValueError, "a replica holds at most %u microbatches, not %R",
                     DN_MAX_LEASE, number);
    return !PyErr_Occurred();
}

static PyObject *member_vote(member_object *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"plan",   "ok",   "tokens", "loss",        "nonfinite", "microbatch",
                            "digest", "used", "want",   "shrink_only", "cut_off",   NULL};
    dn_vote vote = {.microbatch = DN_NO_BATCH, .used = DN_DEFAULT_COUNT, .want = DN_DEFAULT_COUNT};
    int ok = 1, nonfinite = 0, shrink_only = 0;
    if (!PyArg_ParseTupleAndKeywords(
            args, keywords, "O&|p$O&O&pO&O&O&O&pO&:vote", names, dn_convert_plan, &vote, &ok,
            dn_convert_u64, &vote.tokens, convert_loss, &vote, &nonfinite, dn_convert_optional_u64,
            &vote.microbatch, convert_digest, &vote, convert_count, &vote.used, convert_count,
            &vote.want, &shrink_only, dn_convert_u64, &vote.cut_off))
        return NULL;
    vote.ok = ok;
    vote.nonfinite = nonfinite;
    vote.shrink_only = shrink_only;
    dn_member *member = borrow(self);
    return member ? give_back(self, dn_member_vote(member, &vote)) : NULL;
}

static PyObject *member_healed(member_object *self, PyObject *unused) {
    (void)unused;
    dn_member *member = borrow(self);
    return member ? give_back(self, dn_member_healed(member)) : NULL;
}

static PyObject *member_progress(member_object *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"activity", NULL};
    static const char *const activities[DN_ACTIVITIES] = {"working", "waiting", "busy"};
    const char *name = activities[DN_WORKING];
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "|s:progress", names, &name))
        return NULL;
    uint8_t activity = 0;
    while (activity < DN_ACTIVITIES && strcmp(name, activities[activity]) != 0)
        activity++;
    if (activity == DN_ACTIVITIES)
        return PyErr_Format(PyExc_ValueError, "'%s' is not working, waiting or busy", name);
    dn_member *member = borrow(self);
    if (!member)
        return NULL;
    dn_member_progress(member, activity);
    return give_back(self, DANAUS_OK);
}

static PyObject *member_close(member_object *self, PyObject *args, PyObject *keywords) {
    static char *names[] = {"failed", NULL};
    int failed = 0;
    if (!PyArg_ParseTupleAndKeywords(args, keywords, "|p:close", names, &failed))
        return NULL;
    if (self->owner == getpid()) {
        PyThreadState *thread = PyEval_SaveThread();
        dn_member_client_stop(self->client, failed);
        PyEval_RestoreThread(thread);
    }
    Py_RETURN_NONE;
}

static PyObject *member_siblings(member_object *self, void *unused) {
    (void)unused;
    dn_member *member = borrow(self);
    if (!member)
        return NULL;
    uint32_t count = member->serial ? member->hello.ranks : 0;
    dn_buffer *copies = dn_alloc(count, sizeof *copies);
    for (uint32_t rank = 0; rank < count; rank++)
        dn_blob_set(&copies[rank], member->siblings[rank].data, member->siblings[rank].size);
    dn_member_client_give_back(self->client);

    PyObject *siblings = PyTuple_New(count);
    for (uint32_t rank = 0; rank < count; rank++) {
        PyObject *data = siblings ? dn_bytes_of(&copies[rank]) : NULL;
        if (!data || PyTuple_SetItem(siblings, rank, data))
            Py_CLEAR(siblings);
        dn_buffer_free(&copies[rank]);
    }
    free(copies);
    return siblings;
}

static PyMethodDef methods[] = {
    DN_KEYWORD_METHOD("latest", member_latest),
    DN_KEYWORD_METHOD("enter", member_enter),
    DN_KEYWORD_METHOD("next_plan", member_next_plan),
    DN_KEYWORD_METHOD("vote", member_vote),
    {"healed", (PyCFunction)member_healed, METH_NOARGS, NULL},
    DN_KEYWORD_METHOD("progress", member_progress),
    DN_KEYWORD_METHOD("confirm", member_confirm),
    DN_KEYWORD_METHOD("close", member_close),
    {NULL, NULL, 0, NULL},
};

static PyGetSetDef properties[] = {
    {"siblings", (getter)member_siblings, NULL, NULL, NULL},
    {NULL, NULL, NULL, NULL, NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_new, member_new},
    {Py_tp_dealloc, member_dealloc},
    {Py_tp_methods, methods},
    {Py_tp_getset, properties},
    {0, NULL},
};

PyType_Spec dn_member_spec = {
    .name = "danaus._quorum.Member",
    .basicsize = sizeof(member_object),
    .flags = Py_TPFLAGS_DEFAULT,
    .slots = slots,
};
