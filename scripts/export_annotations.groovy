// For QuPath 0.5 or later: writes each image's annotations as GeoJSON next to its slide, where Thyroscope finds them.
// Save the open image first, and run this once. It exports every image in the project.
// Imported Thyroscope predictions are exported only if their class was changed or they are named "Accepted".
import qupath.lib.images.servers.ImageServerBuilder
import qupath.lib.objects.PathTileObject

def replaceEarlierExports = false

// Returns the class that a model predicted for an object, or null if the object is not from a Thyroscope result.
String getPredictedClass(object, hierarchy) {
    def storedClass = object.getMetadata().get("thyroscope.prediction")
    if (storedClass != null)
        return storedClass
    if (object.getName()?.startsWith("Predicted: "))
        return object.getName().substring("Predicted: ".length()).split(" \\| ")[0]
    // In a result without this metadata or name prefix, a tile has p_<class> measurements, and a region is exactly covered by such tiles.
    def className = object.getPathClass()?.toString()
    if (className in ["Needs review", "Could not be read"])
        return className
    if (object.isTile()) {
        def probabilities = object.getMeasurements().findAll { it.key.startsWith("p_") }
        if (probabilities.isEmpty())
            return null
        def maxEntry = probabilities.max { it.value }
        return probabilities.get("p_" + className) == maxEntry.value ? className : maxEntry.key.substring(2)
    }
    def roi = object.getROI()
    if (className == null || object.isDetection() || !roi.isArea())
        return null
    def tiles = hierarchy.getObjectsForROI(PathTileObject, roi).findAll { getPredictedClass(it, hierarchy) == className }
    def tileArea = tiles.sum(0d) { it.getROI().getArea() }
    return !tiles.isEmpty() && Math.abs(tileArea - roi.getArea()) < 0.5 ? className : null
}

boolean isPrediction(object, hierarchy) {
    def userName = (object.getName() ?: "").replaceFirst("^Predicted: .*? \\| ", "").trim()
    def predictedClass = getPredictedClass(object, hierarchy)
    return predictedClass != null && predictedClass == object.getPathClass()?.toString() &&
        !userName.equalsIgnoreCase("Accepted")
}

// Project entries for the same scan region share one file.
def objectsByFile = [:]
for (entry in getProject().getImageList()) {
    def hierarchy = entry.readHierarchy()
    // QuPath's detections include its tiles.
    def candidates = hierarchy.getAnnotationObjects().toList() +
        hierarchy.getDetectionObjects().findAll { getPredictedClass(it, hierarchy) != null }
    def objects = candidates.findAll { !isPrediction(it, hierarchy) }
    if (objects.size() < candidates.size())
        println "${entry.getImageName()}: ${candidates.size() - objects.size()} predictions are not exported"
    if (objects.isEmpty())
        continue
    def builder = entry.getServerBuilder()
    if (!(builder instanceof ImageServerBuilder.DefaultImageServerBuilder)) {
        println "${entry.getImageName()}: not exported, as the image is transformed and its coordinates may differ"
        continue
    }
    // The image name can be edited and need not be unique. The series index identifies the scan region.
    def slide = new File(entry.getURIs().first())
    def arguments = builder.getArgs().toList()
    def optionIndex = arguments.indexOf("--series")
    def name = optionIndex < 0 ? slide.name : slide.name + " - Series " + arguments[optionIndex + 1]
    objectsByFile.get(new File(slide.parentFile, name + ".geojson"), []).addAll(objects)
}

objectsByFile.each { file, objects ->
    if (file.exists() && !replaceEarlierExports) {
        println "Skipped, because the file exists: ${file}"
    } else {
        exportObjectsToGeoJson(objects, file.path, "FEATURE_COLLECTION")
        println "${objects.size()} annotations: ${file}"
    }
}
