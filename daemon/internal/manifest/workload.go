package manifest

import (
	"cmp"
	"maps"
	"slices"
	"strings"

	appsv1 "k8s.io/api/apps/v1"
	batchv1 "k8s.io/api/batch/v1"
	corev1 "k8s.io/api/core/v1"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	metavalidation "k8s.io/apimachinery/pkg/apis/meta/v1/validation"
	"k8s.io/apimachinery/pkg/labels"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/latch-policy/latch/daemon/internal/model"
)

// convertWorkload returns a pod that stands for all of a workload's pods.
func convertWorkload(v *value, id model.ObjectID) (model.Object, error) {
	path := field.NewPath("spec", "template")
	switch id.Kind {
	case "Deployment":
		return decodeTemplate(v, id, path, func(in *appsv1.Deployment) *corev1.PodTemplateSpec { return &in.Spec.Template })
	case "StatefulSet":
		return decodeTemplate(v, id, path, func(in *appsv1.StatefulSet) *corev1.PodTemplateSpec { return &in.Spec.Template })
	case "DaemonSet":
		return decodeTemplate(v, id, path, func(in *appsv1.DaemonSet) *corev1.PodTemplateSpec { return &in.Spec.Template })
	case "ReplicaSet":
		return decodeTemplate(v, id, path, func(in *appsv1.ReplicaSet) *corev1.PodTemplateSpec { return &in.Spec.Template })
	case "ReplicationController":
		return decodeTemplate(v, id, path, func(in *corev1.ReplicationController) *corev1.PodTemplateSpec {
			return cmp.Or(in.Spec.Template, &corev1.PodTemplateSpec{})
		})
	case "Job":
		return decodeTemplate(v, id, path, func(in *batchv1.Job) *corev1.PodTemplateSpec {
			if in.Name != "" && (in.Spec.ManualSelector == nil || !*in.Spec.ManualSelector) {
				added := labels.Set{batchv1.JobNameLabel: in.Name, "job-name": in.Name}
				in.Spec.Template.Labels = labels.Merge(added, in.Spec.Template.Labels)
			}
			return &in.Spec.Template
		})
	}
	path = field.NewPath("spec", "jobTemplate", "spec", "template")
	return decodeTemplate(v, id, path, func(in *batchv1.CronJob) *corev1.PodTemplateSpec { return &in.Spec.JobTemplate.Spec.Template })
}

func decodeTemplate[T any, P apiObject[T]](v *value, id model.ObjectID, path *field.Path, find func(P) *corev1.PodTemplateSpec) (model.Object, error) {
	return decodeAs(v, id, func(in P) (model.Object, field.ErrorList) {
		// A Deployment speaks for its ReplicaSets, and a CronJob for its Jobs.
		if owner := metav1.GetControllerOfNoCopy(in); owner != nil && workloadVersions[owner.Kind] != nil {
			return model.Object{}, nil
		}
		template := find(in)
		pod := model.FromPod(&corev1.Pod{ObjectMeta: metav1.ObjectMeta{Labels: template.Labels}, Spec: template.Spec})
		pod.Key, pod.Workload = id.Key, id.Kind+"/"+id.Name
		faults := metavalidation.ValidateLabels(template.Labels, path.Child("metadata", "labels"))
		return model.Object{Pod: pod}, append(faults, model.ValidatePodSpec(&template.Spec, path.Child("spec"))...)
	})
}

// addTemplates adds a pod for each workload that has none in u. It has the
// workload's name or, if that is taken, a name such as "web.cronjob".
func addTemplates(u model.Update, templates map[model.ObjectID]*model.Pod) {
	running := map[model.Key]bool{}
	for _, pod := range u.Pods {
		running[model.Key{Namespace: pod.Namespace, Name: pod.Workload}] = true
	}
	byKind := func(a, b model.ObjectID) int { return cmp.Compare(a.String(), b.String()) }
	for _, id := range slices.SortedFunc(maps.Keys(templates), byKind) {
		pod := *templates[id]
		if running[model.Key{Namespace: pod.Namespace, Name: pod.Workload}] {
			continue
		}
		for u.Pods[pod.Key] != nil {
			pod.Name += "." + strings.ToLower(id.Kind)
		}
		u.Pods[pod.Key] = &pod
	}
}
