/* Plan and Peer. */
#include "quorum/binding.h"

#include "base/memory.h"

static PyStructSequence_Field peer_fields[] = {
    {"replica", NULL}, {"incarnation", NULL},  {"name", NULL},  {"data", NULL},
    {"holder", NULL},  {"contributing", NULL}, {"since", NULL}, {NULL, NULL},
};

enum { EPOCH_FIELD = 2, COMMITS_FIELD = 3 };

static PyStructSequence_Field plan_fields[] = {
    {"serial", NULL},       {"quorum_id", NULL}, {"epoch", NULL},    {"commits", NULL},
    {"step", NULL},         {"steps", NULL},     {"failures", NULL}, {"members", NULL},
    {"joiners", NULL},      {"me", NULL},        {"index", NULL},    {"founding", NULL},
    {"batches", NULL},      {"deal", NULL},      {"position", NULL}, {"first_batch", NULL},
    {"paused", NULL},       {"last", NULL},      {"finished", NULL}, {"poisoned", NULL},
    {"step_seconds", NULL}, {NULL, NULL},
};

static PyTypeObject *peer_type, *plan_type;

int dn_add_plan_types(PyObject *module) {
    peer_type = PyStructSequence_NewType(&(PyStructSequence_Desc){
        "danaus._quorum.Peer", NULL, peer_fields, DN_COUNT(peer_fields) - 1});
    if (!peer_type || PyModule_AddType(module, peer_type))
        return -1;
    plan_type = PyStructSequence_NewType(&(PyStructSequence_Desc){
        "danaus._quorum.Plan", NULL, plan_fields, DN_COUNT(plan_fields) - 1});
    return plan_type ? PyModule_AddType(module, plan_type) : -1;
}

static void copy_roster(dn_roster *copy, const dn_roster *roster) {
    copy->peers = dn_alloc(roster->count, sizeof(dn_peer));
    copy->count = roster->count;
    for (size_t slot = 0; slot < roster->count; slot++) {
        const dn_peer *peer = &roster->peers[slot];
        dn_peer *twin = &copy->peers[slot];
        *twin = *peer;
        twin->name = twin->data = (dn_buffer){0};
        dn_blob_set(&twin->name, peer->name.data, peer->name.size);
        dn_blob_set(&twin->data, peer->data.data, peer->data.size);
    }
}

void dn_plan_copy_make(dn_plan_copy *copy, const dn_member *member, uint64_t known_version) {
    const dn_plan *plan = &member->plan;
    *copy = (dn_plan_copy){member->serial, member->welcome, *plan, {0}};
    copy->plan.position = (dn_buffer){0};
    copy->plan.batches = (dn_batches){0};
    dn_blob_set(&copy->plan.position, plan->position.data, plan->position.size);
    dn_batches_add_all(&copy->plan.batches, &plan->batches);
    copy->roster.version = member->roster.version;
    if (member->roster.version != known_version)
        copy_roster(&copy->roster, &member->roster);
}

void dn_plan_copy_free(dn_plan_copy *copy) {
    dn_plan_free(&copy->plan);
    dn_roster_free(&copy->roster);
}

/* Steals `fields`. */
static PyObject *record_of(PyTypeObject *type, PyObject *fields) {
    PyObject *record = fields ? PyStructSequence_New(type) : NULL;
    for (Py_ssize_t i = 0; record && i < PyTuple_Size(fields); i++)
        PyStructSequence_SetItem(record, i, Py_NewRef(PyTuple_GetItem(fields, i)));
    Py_XDECREF(fields);
    return record;
}

/* Steals `list`. */
static PyObject *tuple_of(PyObject *list) {
    PyObject *tuple = list ? PyList_AsTuple(list) : NULL;
    Py_XDECREF(list);
    return tuple;
}

static PyObject *peer_to_python(const dn_roster *roster, uint32_t slot) {
    const dn_peer *peer = &roster->peers[slot];
    return record_of(peer_type,
                     Py_BuildValue("IKNNNNK", slot, peer->incarnation, dn_text_of(&peer->name),
                                   dn_bytes_of(&peer->data), PyBool_FromLong(peer->holder),
                                   PyBool_FromLong(peer->contributing), peer->since));
}

static PyObject *peers_to_python(const dn_roster *roster, bool inside) {
    PyObject *list = PyList_New(0);
    for (uint32_t slot = 0; list && slot < roster->count; slot++) {
        if (!roster->peers[slot].incarnation || roster->peers[slot].inside != inside)
            continue;
        PyObject *peer = peer_to_python(roster, slot);
        if (!peer || PyList_Append(list, peer))
            Py_CLEAR(list);
        Py_XDECREF(peer);
    }
    return tuple_of(list);
}

PyObject *dn_roster_to_python(const dn_plan_copy *copy) {
    const dn_roster *roster = &copy->roster;
    uint32_t own = copy->welcome.slot;
    long index = 0;
    for (uint32_t slot = 0; slot < own; slot++)
        index += roster->peers[slot].incarnation && roster->peers[slot].inside;
    return Py_BuildValue("NNNN", peers_to_python(roster, true), peers_to_python(roster, false),
                         peer_to_python(roster, own),
                         roster->peers[own].inside ? PyLong_FromLong(index) : Py_NewRef(Py_None));
}

PyObject *dn_plan_to_python(const dn_plan_copy *copy, PyObject *roster) {
    const dn_plan *plan = &copy->plan;
    PyObject *fields = Py_BuildValue(
        "KKKKKIIOOOONNKNKNNzNd", copy->serial, plan->quorum_id, plan->epoch, plan->commits,
        plan->step, plan->steps, plan->failures, PyTuple_GetItem(roster, 0),
        PyTuple_GetItem(roster, 1), PyTuple_GetItem(roster, 2), PyTuple_GetItem(roster, 3),
        PyBool_FromLong(copy->welcome.founding), tuple_of(dn_list_of(&plan->batches)), plan->deal,
        dn_bytes_of(&plan->position), plan->first_batch, PyBool_FromLong(plan->paused),
        PyBool_FromLong(plan->last), dn_ending_name(plan->ending),
        plan->ending == DN_POISONED ? PyLong_FromUnsignedLongLong(plan->poison)
                                    : Py_NewRef(Py_None),
        (double)plan->commit_ns / 1e9);
    return record_of(plan_type, fields);
}

int dn_convert_plan(PyObject *plan, void *vote) {
    if (!Py_IS_TYPE(plan, plan_type)) {
        PyErr_Format(PyExc_TypeError, "a vote is on a Plan, not on %R", plan);
        return 0;
    }
    dn_vote *result = vote;
    return dn_convert_u64(PyStructSequence_GetItem(plan, EPOCH_FIELD), &result->epoch) &&
           dn_convert_u64(PyStructSequence_GetItem(plan, COMMITS_FIELD), &result->commits);
}
